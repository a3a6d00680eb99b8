//! The files of a made-up model: a byte-level BPE in which every word of three letters is one token, and a template.

use std::{fs, path::Path};

use serde_json::{Map, Value, json};
use text_gen_control::Model;

/// The words have the ids below this.
pub const WORDS: u32 = 26 * 26 * 26;
const TEMPLATE: &str = "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}\
                        <|assistant|>";

pub fn write(folder: &Path) -> Model {
    let (mut names, mut merges, mut stems) = (Vec::new(), Vec::new(), vec!["Ġ".to_owned()]);
    for _ in 0..3 {
        let pairs: Vec<_> = stems.iter().flat_map(|stem| ('a'..='z').map(|letter| (stem.clone(), letter))).collect();
        names.append(&mut stems);
        stems = pairs.iter().map(|(stem, letter)| format!("{stem}{letter}")).collect();
        merges.extend(pairs);
    }
    let names = stems.into_iter().chain(names).chain(('a'..='z').map(String::from));
    let vocab: Map<_, _> = names.zip(0..).map(|(name, id)| (name, json!(id))).collect();
    let special = |(role, id)| {
        json!({
            "id": id, "content": format!("<|{role}|>"), "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let added: Value = ["system", "user", "assistant", "end"].iter().zip(vocab.len()..).map(special).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "pre_tokenizer": bytes, "decoder": bytes, "added_tokens": added,
    });
    let tokenizer = folder.join("tokenizer.json");
    fs::write(&tokenizer, file.to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
    Model { id: "text-gen/simulated".to_owned(), tokenizer, ..Model::default() }
}

/// A text of so many tokens that no cache has seen.
pub fn words(count: usize) -> String {
    let letter = || rand::random_range('a'..='z');
    (0..count).flat_map(|_| [' ', letter(), letter(), letter()]).collect()
}
