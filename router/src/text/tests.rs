use std::sync::Arc;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::*;

/// The library's tokenizer and ours, from one file.
fn load(names: Vec<String>, mut file: Value) -> (tokenizers::Tokenizer, Arc<Tokenizer>) {
    let vocab: Map<_, _> = names.into_iter().zip(0..).map(|(name, id)| (name, json!(id))).collect();
    file["model"] = json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
    let library: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    (library.clone(), Arc::new(Tokenizer::new(library).unwrap()))
}

fn byte_level(mut file: Value) -> (tokenizers::Tokenizer, Arc<Tokenizer>) {
    let mut names: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    names.sort();
    // A word, then tokens that end and begin inside a character.
    names.extend(["Ġword", "ĠðŁ", "ĺĢðŁ", "ï¿½"].map(String::from));
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    (file["pre_tokenizer"], file["decoder"]) = (step.clone(), step);
    load(names, file)
}

fn sentencepiece() -> (tokenizers::Tokenizer, Arc<Tokenizer>) {
    let words = ["▁Hello", "▁world", "▁", "a", "s"].map(String::from);
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let names = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(words).collect();
    load(names, json!({"decoder": {"type": "Sequence", "decoders": decoders}}))
}

fn pieces(tokenizer: &Arc<Tokenizer>, context: &[u32], ids: &[u32]) -> Vec<String> {
    let mut decoder = Decoder::new(tokenizer.clone(), context);
    ids.iter().map(|&id| decoder.push(id).text).collect()
}

#[test]
fn any_byte_level_ids_decode_as_the_library_decodes_them_at_once() {
    let (library, tokenizer) = byte_level(json!({}));
    let likely: Vec<_> = tokenizer.encode("😀한é", true).unwrap().into_iter().chain(256..260).collect();
    let rng = &mut StdRng::seed_from_u64(0);
    for _ in 0..5000 {
        let mut draw = |_| if rng.random_bool(0.8) { *likely.choose(rng).unwrap() } else { rng.random_range(0..256) };
        let ids: Vec<_> = (0..10).map(&mut draw).collect();
        let mut decoder = Decoder::new(tokenizer.clone(), &[]);
        let mut text = String::new();
        for &id in &ids {
            let peeked = decoder.peek(id);
            assert_eq!(decoder.push(id), peeked);
            text += &peeked.text;
        }
        text.extend(decoder.is_mid_character().then_some(char::REPLACEMENT_CHARACTER));
        assert_eq!(text, library.decode(&ids, true).unwrap(), "{ids:?}");
    }
}

#[test]
fn a_sentencepiece_continuation_keeps_its_space_and_its_characters() {
    let (library, tokenizer) = sentencepiece();
    let (hello, world, space, s) = (256, 257, 258, 260);
    let output = [world, s, space, 0xED, 0x95, 0x9C, 0x0A, hello];
    let pieces = pieces(&tokenizer, &[hello], &output);
    assert_eq!(pieces, [" world", "s", " ", "", "", "한", "\n", " Hello"]);
    assert_eq!(format!("Hello{}", pieces.concat()), library.decode(&[&[hello], &output[..]].concat(), true).unwrap());
}

#[test]
fn a_new_text_decodes_as_the_library_decodes_it() {
    let (library, tokenizer) = sentencepiece();
    for ids in [&[256, 257][..], &[258, 256], &[260, 257], &[0xED, 0x95, 0x9C, 257]] {
        let mut decoder = Decoder::for_new_text(tokenizer.clone());
        let text: String = ids.iter().map(|&id| decoder.push(id).text).collect();
        assert_eq!(text, library.decode(ids, true).unwrap());
    }
}

#[test]
fn output_completes_a_character_that_the_prompt_began() {
    let (_, tokenizer) = sentencepiece();
    assert_eq!(pieces(&tokenizer, &[256, 0xF0, 0x9F, 0x98], &[0x80, 260]), ["😀", "s"]);
    assert_eq!(pieces(&tokenizer, &[0xF0, 0x9F, 0x98, 0x80], &[260]), ["s"]);
}

#[test]
fn a_special_token_stays_special_though_it_is_normalized() {
    let end = json!({"id": 1, "content": "</s>", "special": true, "normalized": true,
        "single_word": false, "lstrip": false, "rstrip": false});
    let file = json!({"added_tokens": [end], "normalizer": {"type": "Prepend", "prepend": "▁"}});
    let (library, tokenizer) = load(vec!["a".into(), "</s>".into()], file);
    assert_eq!(library.id_to_token(1).unwrap(), "▁</s>");
    assert_eq!(Decoder::new(tokenizer, &[0]).push(1), Token { id: 1, text: "</s>".into(), special: true });
}

#[test]
fn truncation_and_padding_in_the_file_are_ignored() {
    let (library, tokenizer) = byte_level(json!({
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    }));
    assert_eq!(library.encode("abcdefgh", true).unwrap().len(), 16);
    assert_eq!(tokenizer.encode("abcdefgh", true).unwrap().len(), 8);
}

#[test]
fn dropout_in_the_file_is_ignored() {
    let model = json!({"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"], "dropout": 1.0});
    let library: tokenizers::Tokenizer = json!({"model": model}).to_string().parse().unwrap();
    assert_eq!(library.encode("aa", true).unwrap().get_ids(), [0, 0]);
    assert_eq!(Tokenizer::new(library).unwrap().encode("aa", true).unwrap(), [1]);
}

#[test]
fn stop_strings_are_found_however_the_text_is_cut() {
    let rng = &mut StdRng::seed_from_u64(0);
    let mut word = |lengths| -> String {
        (0..rng.random_range(lengths)).map(|_| *['a', 'b', 'é', 'è'].choose(rng).unwrap()).collect()
    };
    let mut found = 0;
    for _ in 0..5000 {
        let stops = vec![word(1..6), word(3..6)];
        let (mut keep, mut remove) =
            (StopMatcher::new(stops.clone(), StopMode::Keep), StopMatcher::new(stops.clone(), StopMode::Remove));
        let (mut text, mut released) = (String::new(), String::new());
        for piece in (0..10).map(|_| word(0..4)) {
            text += &piece;
            let first = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();
            let (more, stopped) = remove.push(&piece);
            released += &more;
            assert_eq!((keep.push(&piece), stopped), ((piece, first.is_some()), first.is_some()), "{stops:?} {text}");
            let could_begin =
                |&at: &usize| stops.iter().any(|stop| stop.as_bytes().starts_with(&text.as_bytes()[at..]));
            let end = first.map(|(_, at)| at).or_else(|| (0..=text.len()).find(could_begin)).unwrap();
            assert_eq!(released, text[..end], "{stops:?} {text}");
            if stopped {
                found += 1;
                text.truncate(end);
                break;
            }
        }
        assert_eq!(released + &remove.flush(), text);
    }
    assert!((1000..4500).contains(&found), "{found}");
}
