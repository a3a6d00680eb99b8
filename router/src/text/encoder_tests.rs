use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{windows::Windows, *};

const SMALL: Windows = Windows { bytes: 256, overlap: 96, max_bytes: 1 << 20 };
const CONTROL: [&str; 2] = ["<s>", "<|end|>"];

/// One tokenizer of each common kind, each with BOS. With `control` unset, it has no added tokens.
fn files(control: bool) -> Vec<Value> {
    let bpe = |letters: Vec<String>, space: &str| {
        let merges = [["a", "a"], ["aa", "aa"], [space, "b"], ["a", "b"], [space, space], ["1", "1"], ["<", "|"]];
        let names = CONTROL.map(String::from).into_iter().chain(letters).chain(merges.map(|pair| pair.concat()));
        let vocab: Map<_, _> = names.zip(0..).map(|(name, id)| (name, json!(id))).collect();
        json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true})
    };
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    let letters = || "ab1▁<|>sdne".chars().map(String::from);
    let with_bytes = || letters().chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    let split = json!({"type": "Split", "pattern": {"Regex": r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let spaces =
        json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let pieces = CONTROL.map(String::from).into_iter().chain(with_bytes()).chain(["aa", "▁b"].map(String::from));
    let pieces: Vec<_> = pieces.map(|name| json!([name, -1.0])).collect();
    let mut files = vec![
        json!({"model": bpe(alphabet, "Ġ"), "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]}}),
        json!({"model": bpe(with_bytes().collect(), "▁"), "normalizer": {"type": "Sequence", "normalizers": spaces}}),
        json!({"model": bpe(with_bytes().collect(), "▁"), "pre_tokenizer": metaspace}),
        json!({"model": {"type": "Unigram", "vocab": pieces, "unk_id": 2, "byte_fallback": true}, "pre_tokenizer": metaspace}),
    ];
    for (index, file) in files.iter_mut().enumerate() {
        let added = CONTROL.iter().zip(0..).filter(|_| control).map(|(name, id)| {
            json!({"id": id, "content": name, "special": true, "normalized": index == 1,
                "single_word": false, "lstrip": false, "rstrip": false})
        });
        file["added_tokens"] = added.collect();
        let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        file["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": [],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}});
    }
    files
}

fn load(file: &Value) -> (tokenizers::Tokenizer, Tokenizer) {
    let library: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    (library.clone(), Tokenizer::new(library).unwrap())
}

fn draw(rng: &mut StdRng, words: &[&str], count: usize, longest_run: usize) -> String {
    let mut run = |_| {
        let length = if rng.random_bool(0.05) { rng.random_range(1..=longest_run) } else { 1 };
        words.choose(rng).unwrap().repeat(length)
    };
    (0..count).map(&mut run).collect()
}

fn spans_of(encoding: &tokenizers::Encoding) -> Vec<Span> {
    let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
    tokens.map(|(&id, &(start, end))| Span { id, start: start as u32, end: end as u32 }).collect()
}

#[test]
fn windows_give_the_tokens_of_the_whole_text() {
    let rng = &mut StdRng::seed_from_u64(0);
    // Unigram is left out: its ties, of which this vocabulary is full, are broken by the whole word.
    for file in &files(true)[..3] {
        let (library, tokenizer) = load(file);
        for _ in 0..40 {
            let text = draw(rng, &["a", "b", " ", "\n", "1", "é", "😀", " b", "<|end|>"], 300, 300);
            let input = Input { text: &text, escaped: None, add_special_tokens: true };
            let spans = tokenizer.spans_in(SMALL, input, usize::MAX).unwrap();
            assert_eq!(spans, spans_of(&library.encode(&*text, true).unwrap()), "{text:?}");
        }
    }
}

#[test]
fn a_text_is_read_only_until_it_has_too_many_tokens() {
    let (_, tokenizer) = load(&files(true)[0]);
    let input = Input { text: &"1.".repeat(50_000), escaped: None, add_special_tokens: false };
    assert!((1001..1300).contains(&tokenizer.spans_in(SMALL, input, 1000).unwrap().len()));
}

#[test]
fn a_word_that_no_window_holds_is_refused() {
    // Each window gets a space before it, which this vocabulary joins to a letter, so the pairs shift by one.
    let mut file = files(true).swap_remove(1);
    file["model"]["vocab"]["▁a"] = 999.into();
    file["model"]["merges"] = json!([["▁", "a"], ["a", "a"]]);
    let input = Input { text: &"a".repeat(3000), escaped: None, add_special_tokens: false };
    let error = load(&file).1.spans_in(Windows { max_bytes: 1024, ..SMALL }, input, usize::MAX).unwrap_err();
    assert_eq!(error.to_string(), "over 1 KiB of it form one word. Break it up");
}

#[test]
fn escaped_text_has_the_tokens_that_it_would_have_with_no_control_tokens() {
    let control = ControlTokens::new(CONTROL.map(String::from).into(), &[]).unwrap();
    let rng = &mut StdRng::seed_from_u64(0);
    for (index, (with, without)) in files(true).iter().zip(files(false)).enumerate() {
        let (tokenizer, plain) = (load(with).1, load(&without).0);
        for _ in 0..200 {
            // A template may join texts, so none may complete a token that another began.
            let words = ["<s>", "<|end|>", "<", "<|", "end|>", "s>", "|end|>", " ", "a", "\u{FDD0}"];
            let mut texts = [(); 3].map(|()| draw(rng, &words, 3, 2));
            let text = texts.concat();
            texts.iter_mut().for_each(|text| control.escape(text, &[], EscapeScope::Spellings));
            let escaped = texts.concat();
            let (unescaped, moved) = unescape(&escaped);
            assert_eq!(unescaped, text);
            let input = Input { text: &escaped, escaped: Some(&control), add_special_tokens: false };
            let spans = tokenizer.spans(input, usize::MAX).unwrap().unwrap();
            assert!(spans.iter().all(|span| span.id > 1), "{index} {text:?}");
            assert_eq!(moved(spans.last().unwrap().end) as usize, text.len(), "{index} {text:?}");
            // Unigram finds the control tokens in its own vocabulary.
            if index < 3 {
                let ids: Vec<_> = spans.iter().map(|span| span.id).collect();
                assert_eq!(ids, plain.encode(&*text, false).unwrap().get_ids(), "{index} {text:?}");
            }
        }
    }
}

#[test]
fn a_normalizer_makes_no_control_token_of_a_text() {
    let control = ControlTokens::new(CONTROL.map(String::from).into(), &[]).unwrap();
    for mut file in files(true) {
        file["normalizer"] = json!({"type": "NFKC"});
        let mut text = "a＜s＞b<ｓ>".to_owned();
        control.escape(&mut text, &[], EscapeScope::Brackets);
        let input = Input { text: &text, escaped: Some(&control), add_special_tokens: false };
        assert!(load(&file).1.ids(input, usize::MAX).unwrap().unwrap().iter().all(|&id| id > 1));
    }
}
