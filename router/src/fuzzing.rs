//! What has to hold for any input to the parsers written here. `make fuzz-parsers` searches for inputs that break
//! it, and the test below runs those that once did, among random ones.

use std::{
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use serde_json::{Map, Value, json};

use crate::{
    chat::{
        Compiled,
        answer::{
            Choice, OutputFormat,
            examples::{self, EXAMPLES, TOKENS, check_calls, parse},
        },
    },
    grammar::{Compiler, Grammar, Guide, NotCompiled},
    text::{Decoder, StopMatcher, StopMode, Tokenizer},
};

pub const EOS: u32 = 256;
const SHAPES: usize = 4 * EXAMPLES.len();

/// A token is a byte, the end, or a marker as a special token.
pub static TOKENIZER: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| {
    let vocab: Map<_, _> = (0..EOS).map(|byte| (format!("<0x{byte:02X}>"), json!(byte))).collect();
    let added = ["<eos>"].iter().chain(TOKENS).zip(EOS..).map(|(name, id)| {
        json!({"id": id, "content": name, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "ByteFallback"},
        "added_tokens": added.collect::<Vec<_>>(),
    });
    Arc::new(Tokenizer::new(file.to_string().parse().unwrap()).unwrap())
});

/// Two stop strings and then the pieces of a text, against a plain search.
pub fn stops(input: &[u8]) {
    let fields = fields(input);
    let Some((stops, pieces)) = fields.split_at_checked(2) else { return };
    let stops: Vec<_> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
    let mut matcher = StopMatcher::new(stops.clone(), StopMode::Remove);
    let (mut text, mut released) = (String::new(), String::new());
    for piece in pieces {
        text += piece;
        let first = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();
        let (more, stopped) = matcher.push(piece);
        released += &more;
        assert_eq!(stopped, first.is_some());
        if let Some((_, at)) = first {
            return assert_eq!(released, text[..at]);
        }
    }
    assert_eq!(released + &matcher.flush(), text);
}

/// Bytes decoded one at a time, against all at once.
pub fn decoder(input: &[u8]) {
    let mut decoder = Decoder::new(TOKENIZER.clone(), &[]);
    let mut text: String = input.iter().map(|&byte| decoder.push(byte.into()).text).collect();
    text.extend(decoder.is_mid_character().then_some(char::REPLACEMENT_CHARACTER));
    assert_eq!(text, String::from_utf8_lossy(input));
}

/// Any text parses the same however it is cut. A byte that is no UTF-8 stands for a marker or the head of a call.
pub fn answer(input: &[u8]) {
    let Some((&number, input)) = input.split_first() else { return };
    let shape = numbered_shape(number.into());
    let markers = shape.example_markers();
    let word = |byte: &u8| markers.iter().cycle().nth(usize::from(*byte)).map(String::as_str);
    let chunks = input.utf8_chunks().flat_map(|chunk| [Some(chunk.valid()), chunk.invalid().first().and_then(word)]);
    parse(&shape, &chunks.flatten().collect::<String>());
}

/// The bytes steer a model through an answer's grammar. Whatever that allows parses into valid calls.
pub fn walk(input: &[u8]) {
    static GUIDES: [OnceLock<Guide>; SHAPES] = [const { OnceLock::new() }; SHAPES];
    let Some((&number, choices)) = input.split_first() else { return };
    let shape = numbered_shape(number.into());
    let mut guide = GUIDES[usize::from(number) % SHAPES].get_or_init(|| guide(&shape, None).unwrap()).clone();
    let mut bytes = Vec::new();
    // Once the choices run out, it heads for the end.
    for choice in choices.iter().map(Some).chain([None; 200]) {
        let allowed = allowed(&mut guide);
        let mut preferred = choice.map(|&byte| byte.into()).into_iter().chain([EOS, 34, 125, 93]);
        let id = match choice.filter(|&&byte| !allowed.contains(&byte.into())) {
            Some(&byte) => allowed[allowed.len() - 1 - usize::from(u8::MAX - byte) % allowed.len()],
            None => preferred.find(|id| allowed.contains(id)).unwrap_or(allowed[allowed.len() - 1]),
        };
        if id == EOS {
            check_calls(&shape, &String::from_utf8(bytes).unwrap());
            return;
        }
        bytes.extend_from_slice(&TOKENIZER.piece(id).bytes);
        guide.push(id);
    }
}

/// Any pattern or schema is compiled or refused. One that spells out a text allows that text, and no longer one.
pub fn grammar(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let compile = |grammar| guide(&OutputFormat::default(), Some(&grammar));
    let given = serde_json::from_str(text).map_or_else(|_| Grammar::Regex(text.to_owned()), Grammar::Schema);
    assert!(compile(given).err().is_none_or(|error| !error.contains("gave up")), "the compiler panicked");

    let escapes = |letter: char| r"\.+*?()|[]{}^$".contains(letter).then_some('\\').into_iter().chain([letter]);
    if !text.is_empty() {
        let guide = compile(Grammar::Regex(text.chars().flat_map(escapes).collect())).unwrap();
        let mut ids: Vec<_> = input.iter().map(|&byte| u32::from(byte)).collect();
        assert!(accepts_ids(guide.clone(), &ids));
        ids.push(ids[0]);
        assert!(!accepts_ids(guide, &ids));
    }
}

/// Any source compiles or is refused, and the filters and methods written here take any text.
pub fn template(input: &[u8]) {
    const SOURCE: &str = "{{ [a.title(), a.strip(), a | trim(b), a.split(), a.rsplit(b, 1), a.removeprefix(b), \
        a.partition(b) | join, a.rpartition(b) | join, value] | tojson(ensure_ascii=b < a, indent=b | length % 3) }}";
    static TEMPLATE: LazyLock<Compiled> = LazyLock::new(|| Compiled::new("", SOURCE, Map::new()).unwrap());
    let [a, b, ..] = &fields(input)[..] else { return };
    drop(Compiled::new("", a, Map::new()));
    let value: Value = serde_json::from_str(a).unwrap_or_default();
    let variables = [("a", json!(a)), ("b", json!(b)), ("value", value.clone())];
    let text =
        TEMPLATE.render(Vec::new(), variables.map(|(name, value)| (name.into(), value)).into_iter().collect(), false);
    // One more level of nesting may be one too many to read back.
    if let Ok(read) =
        serde_json::from_str::<Value>(&text.unwrap()).map_err(|e| assert!(e.to_string().contains("recursion")))
    {
        assert_eq!([&read[6], &read[7], &read[8]], [&json!(a), &json!(a), &value]);
    }
}

fn fields(input: &[u8]) -> Vec<String> {
    input.split(|&byte| byte == 0xFF).map(|field| String::from_utf8_lossy(field).into_owned()).collect()
}

pub fn guide(shape: &OutputFormat, given: Option<&Grammar>) -> Result<Guide, String> {
    static COMPILER: LazyLock<Arc<Compiler>> =
        LazyLock::new(|| Arc::new(Compiler::new(TOKENIZER.clone(), &[EOS], TOKENS, None)));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let source = shape.clone().constrain(given).remove(0)?;
    match runtime.block_on(COMPILER.compile(source, &shape.tokens(), 1, Duration::MAX)) {
        Ok(mut guides) => Ok(guides.remove(0)),
        Err(NotCompiled::Unusable(why)) => Err(why),
        Err(fault) => panic!("{fault:?}"),
    }
}

fn numbered_shape(number: usize) -> OutputFormat {
    let tools = examples::tools([Choice::Auto, Choice::Required][number % 2], number % 4 < 2);
    EXAMPLES[number % SHAPES / 4].output(Some(tools))
}

pub fn allowed(guide: &mut Guide) -> Vec<u32> {
    let mask = guide.mask().unwrap();
    (0..mask.len() as u32 * 8).filter(|id| mask[*id as usize / 8] >> (id % 8) & 1 == 1).collect()
}

pub fn accepts_ids(mut guide: Guide, ids: &[u32]) -> bool {
    ids.iter().chain(&[EOS]).all(|&id| {
        let is_allowed = allowed(&mut guide).contains(&id);
        guide.push(id);
        is_allowed
    })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    const FINDINGS: &[&[u8]] = &[
        // A number that was read one bit off, and so reached the prompt with other digits.
        b"3333333333333333333333333333333333333333333\xFF",
    ];

    #[test]
    fn past_findings_and_random_inputs_break_nothing() {
        let random = &mut StdRng::seed_from_u64(0);
        let mut draw = || {
            let length = random.random_range(0..30);
            (0..length).map(|_| *b"ab \n{}\"\\/<\xC3\xA9\xF8\xFB\xFF\xFF".choose(random).unwrap()).collect::<Vec<_>>()
        };
        for input in FINDINGS.iter().map(|input| input.to_vec()).chain((0..300).map(|_| draw())) {
            [stops, decoder, answer, walk, grammar, template].iter().for_each(|check| check(&input));
        }
    }
}
