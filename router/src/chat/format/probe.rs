//! Reads a format off a chat template, by rendering short chats whose texts can be found again in the result.

use serde_json::{Value, json};

use super::{
    ArgumentTags, Calls, Match, Pattern, Syntax, Tags,
    pattern::{KEY_ENDS, is_tag, words},
};
use crate::chat::{Compiled, REASONING_NAMES};

const QUESTION: &str = "zqquestion";
const THOUGHT: &str = "zqthought";
const ANSWER: &str = "zqanswer";
const NAMES: [&str; 2] = ["zqfirst", "zqsecond"];
/// Mistral's templates insist on nine letters or digits.
const IDS: [&str; 2] = ["zqcallone", "zqcalltwo"];
/// The keys of two strings, out of the alphabet's order, and of a number.
const KEYS: [&str; 3] = ["zqkeyb", "zqkeya", "zqkeyc"];
const STRING: &str = "zqstring";
const NUMBER: u32 = 7_654_321;

/// Each text here is what the template writes after the user's question.
pub struct Probe<'a> {
    template: &'a Compiled,
    tools: Value,
    /// With the opening of the assistant's turn.
    prompt: String,
    /// Before an answer's words and past the prompt, and after the words.
    lead: String,
    turn_end: String,
    /// The part of the prompt that a finished turn does not have.
    unmatched: String,
}

impl<'a> Probe<'a> {
    pub fn new(template: &'a Compiled) -> Option<Self> {
        let types = KEYS.iter().zip(["string", "string", "integer"]);
        let properties: Value = types.map(|(key, kind)| (*key, json!({"type": kind, "description": "-"}))).collect();
        let parameters = json!({"type": "object", "properties": properties, "required": KEYS});
        let tool = |name| json!({"type": "function", "function": {"name": name, "description": "-", "parameters": parameters}});
        [json!(NAMES.map(tool)), Value::Null].into_iter().find_map(|tools| {
            let prompt = render(template, &tools, None)?;
            let turn = render(template, &tools, Some(json!({"role": "assistant", "content": ANSWER})))?;
            let (before, turn_end) = turn.split_once(ANSWER)?;
            let [lead, unmatched] = past_common(before, &prompt).map(String::from);
            Some(Self { template, tools, lead, turn_end: turn_end.to_owned(), unmatched, prompt })
        })
    }

    /// The text in which one turn ends and the next begins.
    pub fn turn_markup(&self) -> String {
        format!("{} {}", self.prompt, self.turn_end)
    }

    /// Whether a thought ends as a whole message does.
    pub fn ends_message(&self, thinking: &Tags) -> bool {
        words(&thinking.close.text()).next().is_some_and(|tag| self.turn_end.contains(tag))
    }

    pub fn thinking(&self) -> Option<Tags> {
        let mut message = json!({"role": "assistant", "content": ANSWER});
        REASONING_NAMES.iter().for_each(|name| message[name] = THOUGHT.into());
        let turn = render(self.template, &self.tools, Some(message))?;
        let (before, after) = turn.split_once(THOUGHT)?;
        let between = after.split_once(ANSWER)?.0.trim();
        // What an answer without a thought begins with too is no part of the closing.
        let first = words(between).next()?;
        let close = &between[..between.len() - common_end(&between[first.len()..], self.lead.trim_end())];
        let opened = words(self.prompt.trim_end()).last().filter(|word| is_tag(word));
        let open = past_common(before, &self.prompt).into_iter().chain(opened).find(|text| !text.trim().is_empty())?;
        words(close).any(is_tag).then(|| Tags::new(open, close))
    }

    /// What stands around the words of an answer.
    pub fn answer(&self, thinking: Option<&Tags>) -> Tags {
        let open = past_thinking(&self.lead, thinking);
        // A prompt that opens no turn leaves it unclear what the model writes.
        let is_opened = || render_chat(self.template, &self.tools, None, false).as_ref() != Some(&self.prompt);
        if open.is_empty() || !past_thinking(&self.unmatched, thinking).is_empty() || !is_opened() {
            return Tags::default();
        }
        let tags: Vec<_> = words(&self.turn_end).filter(|word| is_tag(word)).collect();
        let has_tag = words(open).any(is_tag);
        Tags {
            // A bare word is a marker only with the whitespace after it.
            open: if has_tag { Pattern::new(open).trimmed() } else { Pattern::exact(open) },
            close: if has_tag && tags.len() > 1 { Pattern::exact(tags[0]) } else { Pattern::default() },
        }
    }

    pub fn calls(&self, thinking: Option<&Tags>) -> Option<Calls> {
        let arguments = json!({KEYS[0]: STRING, KEYS[1]: STRING, KEYS[2]: NUMBER});
        // Templates differ in the arguments and the content that they take.
        let shapes =
            [arguments.clone(), arguments.to_string().into()].map(|it| [(it.clone(), json!("")), (it, json!(null))]);
        [2, 1].into_iter().find_map(|count| {
            shapes.iter().flatten().find_map(|(arguments, content)| {
                let call = |(name, id)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
                let calls: Vec<_> = NAMES.into_iter().zip(IDS).take(count).map(call).collect();
                let message = json!({"role": "assistant", "content": content, "tool_calls": calls});
                self.read_calls(&render(self.template, &self.tools, Some(message))?, thinking)
            })
        })
    }

    fn read_calls(&self, turn: &str, thinking: Option<&Tags>) -> Option<Calls> {
        let text = past_thinking(past_common(turn, &self.prompt)[0], thinking);
        let text = text.strip_prefix(past_thinking(&self.lead, thinking).trim_end()).unwrap_or(text).trim_start();
        let call = Call::read(text).filter(|call| call.head.contains(NAMES[0]))?;
        let before_name = call.head.split(NAMES[0]).next()?;
        let first = &call.head
            [words(before_name).find(|word| is_tag(word)).and_then(|tag| before_name.find(tag)).unwrap_or(0)..];
        let second =
            Call::read(call.rest).filter(|next| next.head.contains(NAMES[1]) && self.end_in(next.head).is_none());
        let rest = second.as_ref().map_or(call.rest, |second| second.rest);
        let (mut last, mut end) = (rest[..self.end_in(rest).unwrap_or(rest.len())].trim_end(), None);
        if last.contains(NAMES[0]) || last.contains(NAMES[1]) {
            return None;
        }
        if self.end_in(rest).is_none() && !self.turn_end.trim().is_empty() {
            let is_own = |tag: &&str| is_tag(tag) && second.as_ref().is_none_or(|second| !second.head.contains(tag));
            end = words(last).last().filter(is_own);
            last = &last[..last.len() - end.map_or(0, str::len)];
        }
        let next = second.map(|second| with_placeholders(second.head));
        let calls = Calls::new(&with_placeholders(first), next.as_deref(), &with_placeholders(last), call.syntax);
        Some(Calls { end: end.map(Pattern::exact).unwrap_or_default(), sorts_keys: call.sorts_keys, ..calls })
    }

    /// Where a turn ends in this text.
    fn end_in(&self, text: &str) -> Option<usize> {
        let ends = words(&self.turn_end).filter(|word| is_tag(word)).chain([self.turn_end.trim()]);
        ends.filter(|end| !end.is_empty()).filter_map(|end| text.find(end)).min()
    }
}

/// The first call in a text.
struct Call<'a> {
    head: &'a str,
    syntax: Syntax,
    sorts_keys: bool,
    /// All that follows its arguments.
    rest: &'a str,
}

impl<'a> Call<'a> {
    fn read(text: &'a str) -> Option<Self> {
        let sorts_keys = text.find(KEYS[1])? < text.find(KEYS[0])?;
        let (head, rest) = text.split_once(KEYS[usize::from(sorts_keys)])?;
        let (before_string, rest) = rest.split_once(STRING)?;
        let (between, rest) = rest.split_once(KEYS[usize::from(!sorts_keys)])?;
        let (before_number, rest) = rest.split_once(KEYS[2])?.1.split_once(&NUMBER.to_string())?;
        let within = |head: &'a str, [open, close]: [char; 2], syntax| {
            let (head, rest) = (head.trim_end().strip_suffix(open)?, rest.trim_start().strip_prefix(close)?);
            Some(Self { head, syntax, sorts_keys, rest })
        };
        let squeezed: String = before_string.split_whitespace().collect();
        match (&*squeezed, squeezed.strip_prefix(':')) {
            ("\":\"", _) => return within(head.strip_suffix('"')?, ['{', '}'], Syntax::Json),
            ("=\"" | "='", _) => return within(head, ['(', ')'], Syntax::Python),
            (_, Some(quote)) if !quote.is_empty() => return within(head, ['{', '}'], Syntax::Delimited(quote.into())),
            _ => {}
        }
        let (after_value, before_key) = between.split_at(between.len() - common_end(between, head));
        let rest = rest.strip_prefix(after_value)?;
        let close = words(rest.trim_start()).next().filter(|word| is_tag(word))?;
        let (close, rest) = rest.split_at(rest.find(close)? + close.len());
        if before_key.trim().is_empty() || after_value.trim().is_empty() || !before_string.starts_with(KEY_ENDS) {
            return None;
        }
        let padding = [
            &before_string[before_string.trim_end().len()..],
            &after_value[..after_value.len() - after_value.trim_start().len()],
        ];
        let tags = ArgumentTags {
            before_key: Pattern::new(before_key),
            before_string: Pattern::new(before_string).trimmed(),
            before_other: Pattern::new(before_number).trimmed(),
            padding: padding.map(String::from),
            after_value: Pattern::new(after_value.trim_start()),
            close: Pattern::new(close),
        };
        Some(Self { head: head.strip_suffix(before_key)?, syntax: Syntax::Tagged(tags.into()), sorts_keys, rest })
    }
}

fn render(template: &Compiled, tools: &Value, answer: Option<Value>) -> Option<String> {
    let opens_turn = answer.is_none();
    render_chat(template, tools, answer, opens_turn)
}

fn render_chat(template: &Compiled, tools: &Value, answer: Option<Value>, opens_turn: bool) -> Option<String> {
    let messages: Vec<_> = [json!({"role": "user", "content": QUESTION})].into_iter().chain(answer).collect();
    let variables = [
        ("messages", messages.into()),
        ("tools", tools.clone()),
        ("documents", Value::Null),
        ("add_generation_prompt", opens_turn.into()),
        ("enable_thinking", true.into()),
        ("thinking", true.into()),
    ];
    let mut context = template.special_tokens.clone();
    context.extend(variables.map(|(name, value)| (name.to_owned(), value)));
    Some(template.run(&context).ok()?.rsplit_once(QUESTION)?.1.to_owned())
}

fn with_placeholders(text: &str) -> String {
    let text = NAMES.iter().fold(text.to_owned(), |text, name| text.replace(name, "«name»"));
    let text = IDS.iter().fold(text, |text, id| text.replace(id, "«id»"));
    words(&text).map(|word| if word.bytes().all(|byte| byte.is_ascii_digit()) { "«index»" } else { word }).collect()
}

/// What is left of two texts after the words that both begin with.
fn past_common<'a>(mut one: &'a str, mut other: &'a str) -> [&'a str; 2] {
    loop {
        (one, other) = (one.trim_start(), other.trim_start());
        match words(one).next().filter(|word| words(other).next() == Some(word)) {
            Some(word) => (one, other) = (&one[word.len()..], &other[word.len()..]),
            None => return [one, other],
        }
    }
}

/// The length of the words that two texts both end with.
fn common_end(one: &str, other: &str) -> usize {
    let [one, other] = [one, other].map(|text| words(text).collect::<Vec<_>>());
    one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).map(|(word, _)| word.len()).sum()
}

/// Without the tags of an empty thought.
fn past_thinking<'a>(text: &'a str, thinking: Option<&Tags>) -> &'a str {
    let tags = thinking.into_iter().flat_map(|tags| [&tags.open, &tags.close]);
    tags.fold(text.trim_start(), |text, tag| match tag.find(text, &[], true) {
        Match::Whole(length, _) => text[length..].trim_start(),
        _ => text,
    })
}
