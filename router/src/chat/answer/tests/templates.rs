//! A call as a template renders it has to parse back to the same call, and the grammars have to allow it.

use std::{env, fs};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::chat::format::pattern::{is_tag, words};

const QUESTION: &str = "Will it rain?";

fn parameters() -> Value {
    let of = |kind: &str| json!({"type": kind, "description": "-"});
    let place = json!({"properties": {"near": of("boolean"), "tags": {"type": "array", "items": of("string")}}});
    let mut properties = json!({"city": of("string"), "code": of("string"), "days": of("integer"), "exact": of("boolean"),
        "lines": of("string"), "place": of("object"), "share": of("number")});
    properties["place"]["properties"] = place["properties"].clone();
    properties["place"]["additionalProperties"] = of("string");
    json!({"type": "object", "properties": properties, "required": ["city"]})
}

/// What the model writes of a turn with these calls, and the prompt before it.
fn rendered(template: &Compiled, calls: &[(&str, Value)]) -> Option<(String, String)> {
    let render = |message: Option<Value>| {
        let tool = |name| json!({"type": "function", "function": {"name": name, "description": "-", "parameters": parameters()}});
        let messages: Vec<_> = [json!({"role": "user", "content": QUESTION})].into_iter().chain(message).collect();
        let context = json!({"add_generation_prompt": messages.len() == 1, "messages": messages, "functions": "[]",
            "tools": [tool("weather"), tool("weather_now")], "datetime": "", "bos_token": "<s>", "eos_token": "</s>"});
        Some(template.run(context.as_object()?).ok()?.rsplit_once(QUESTION)?.1.to_owned())
    };
    let shapes = [(false, json!("")), (false, json!(null)), (true, json!("")), (true, json!(null))];
    let turn = shapes.into_iter().find_map(|(as_text, content)| {
        let call = |(index, (name, arguments)): (usize, &(&str, Value))| {
            let arguments = if as_text { arguments.to_string().into() } else { arguments.clone() };
            json!({"id": format!("abcdefgh{index}"), "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        let message = json!({"role": "assistant", "content": content, "tool_calls": Vec::from_iter(calls.iter().enumerate().map(call))});
        render(Some(message)).filter(|turn| calls.iter().all(|(name, _)| turn.contains(name)) && !turn.contains("{'city"))
    })?;
    // It begins where the turn parts from the prompt, and ends where a turn of words does.
    let (prompt, said) = (render(None)?, render(Some(json!({"role": "assistant", "content": "Yes"})))?);
    let common: usize = words(&turn).zip(words(&prompt)).take_while(|(a, b)| a == b).map(|(a, _)| a.len()).sum();
    let (before, end) = said.split_once("Yes")?;
    // The header of a turn that the prompt has elsewhere, since it adds a message of its own.
    let header = before.get(common..).filter(|it| turn[common..].starts_with(it) && prompt.ends_with(it));
    let (prompt, turn) = turn.split_at(common + header.map_or(0, str::len));
    let ends = words(end).filter(|word| is_tag(word)).chain([end.trim()]).filter(|end| !end.is_empty());
    let last = turn.rfind(calls[calls.len() - 1].0)?;
    let length = ends.filter_map(|end| turn[last..].find(end)).min().map_or(turn.len(), |at| last + at);
    Some((prompt.to_owned(), turn[..length].to_owned()))
}

/// Says how many calls at once the template has shown, or what went wrong.
fn round_trip(template: &Compiled, format: &Arc<Format>) -> Result<usize, String> {
    let first = json!({"city": "Zürich, \"old\" town's 😀", "code": "007", "days": 3, "exact": true,
        "lines": "  if a < b:\n    f({'x': 1}) </tool_call>\n", "place": {"near": false, "tags": ["a", "b c"]}, "share": -0.5});
    let (calls, random) = ([("weather", first), ("weather_now", json!({"city": ""}))], &mut StdRng::seed_from_u64(0));
    let mut shown = 0;
    for calls in [&calls[..1], &calls] {
        let Some((prompt, mut text)) = rendered(template, calls) else { break };
        let output = |choice, strict| {
            let tool = |name: &str| Tool { name: name.to_owned(), parameters: parameters(), strict };
            let tools = Tools { callable: vec![tool("weather"), tool("weather_now")], choice, parallel: true };
            OutputFormat::new(format, &prompt, "", Some(tools), None)
        };
        let free = output(Choice::Auto, false);
        // A template leaves out the thought of an earlier turn, or only its opening.
        let tags = free.thinking.as_ref().map(|tags| (tags.open.text(), tags.close.text()));
        if let Some((open, _)) = tags.filter(|(_, close)| !free.is_thinking && text.trim_start().starts_with(close)) {
            text.insert_str(0, &open);
        }
        let answer = parse(&free, &text);
        if calls_of(&answer) != calls || !answer.content.is_empty() || !answer.reasoning.is_empty() {
            return Err(format!("{text:?} gives {answer:?}"));
        }
        for _ in 0..20 {
            assert_eq!(parse_pieces(&free, text.split_inclusive(|_| random.random_bool(0.25))), answer, "{text:?}");
        }
        let own = written(&free, calls);
        if calls_of(&parse(&free, &own)) != calls {
            return Err(format!("it is written as {own:?}"));
        }
        for (choice, strict) in [(Choice::Auto, false), (Choice::Auto, true), (Choice::Required, false)] {
            // Held to a schema, lists and objects inside other syntaxes are JSON, which `own` has.
            let text = if choice == Choice::Auto && !strict { &text } else { &own };
            if !accepts(&output(choice, strict), None, text) {
                return Err(format!("the grammar for {choice:?}, strict {strict}, bars {text:?}"));
            }
        }
        shown = calls.len();
    }
    Ok(shown)
}

#[test]
fn calls_as_the_examples_render_them_parse_back_and_are_allowed() {
    for example in &EXAMPLES {
        let expected = match example.name {
            "no format" => 0,
            "bare JSON, one call" | "channels" => 1,
            _ => 2,
        };
        assert_eq!(round_trip(&example.template(), example.format()), Ok(expected), "{}", example.name);
    }
}

#[test]
#[ignore = "`make test-templates` runs it on a folder of templates"]
fn calls_as_a_folder_of_templates_renders_them_parse_back_and_are_allowed() {
    let folder = env::var("TEMPLATES").expect("TEMPLATES names a folder of .jinja files");
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();
    let (mut passed, mut failed, mut slowest) = (0, 0, std::time::Duration::ZERO);
    for path in &paths {
        let tokens = JsonObject::from_iter([("bos_token".into(), "<s>".into()), ("eos_token".into(), "</s>".into())]);
        let name = path.file_stem().unwrap().to_string_lossy();
        let Ok(template) = Compiled::new(&name, &fs::read_to_string(path).unwrap(), tokens) else {
            println!("{name}: does not compile");
            continue;
        };
        let began = std::time::Instant::now();
        let format = Arc::new(Format::detect(&template, &Value::Null, &[]));
        slowest = slowest.max(began.elapsed());
        let outcome = round_trip(&template, &format);
        passed += usize::from(matches!(outcome, Ok(1..)));
        failed += usize::from(outcome.is_err());
        let verdict = outcome.map_or_else(|why| format!("FAILS: {why}"), |count| format!("shows {count} calls"));
        println!("{name}: {verdict}\n    {format}");
    }
    println!("Of {} templates, {} show calls, and those of {passed} parse back.", paths.len(), passed + failed);
    println!("The longest time to find a format was {slowest:?}.");
    assert_eq!(failed, 0);
}
