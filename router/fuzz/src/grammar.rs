#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| text_gen_router::fuzzing::grammar(input));
