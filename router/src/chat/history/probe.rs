//! Finds out which repairs a template needs, by rendering small chats and looking for each of their texts.

use serde_json::{Value, json};

use super::{
    Chat, Shape,
    calls::calling,
    repair::{Repair, Repair::*, Repairs, Speaker},
    schemas::SchemaPart,
    tools::ToolsPlace,
};
use crate::chat::{Compiled, Content, Ending, JsonObject, Message, Piece, Role, ToolCall, format::Format};

/// Each text that has to reach the prompt is this word and a number.
const WORD: &str = "Probe";
const TOOL: &str = "listed_function";
const INSIDE: &str = "Inside_the_schema";
const THOUGHT: &str = "A thought";
/// Besides the two that transformers fills in.
const THINKING_FIELDS: [&str; 3] = ["reasoning", "tool_plan", "thought"];

/// For chats without tools, and for those with.
pub fn shapes(template: &Compiled, format: &Format) -> [Shape; 2] {
    let tools = ToolsPlace::Variable { name: "tools".to_owned(), as_text: false };
    let shape = Shape { repairs: Repairs::default(), tools };
    let properties = json!({"key": {"type": "string", "description": "A key"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
    let mut plain = Prober { template, format, shape, has_tools: false, variables: JsonObject::new(), parameters };
    let renders = plain.mend("user", &[&[ContentAsParts], &[DefaultVariables]]);
    let mut with_tools = Prober { has_tools: true, ..plain.clone() };
    let takes_tools = with_tools.find_tools();
    if takes_tools || renders {
        plain.shape.tools = with_tools.shape.tools.clone();
    } else if template.reads("tools") {
        with_tools.shape.tools = plain.shape.tools.clone();
    }
    [(plain, renders), (with_tools, renders || takes_tools)].map(|(mut prober, renders)| {
        if renders {
            prober.probe_roles();
            prober.probe_calls();
            prober.probe_thinking();
            prober.probe_content();
            prober.probe_schemas();
        } else {
            // It may need a variable of the client's. Nothing is known then, and most templates want text.
            prober.shape.repairs.0.extend(Speaker::ALL.map(JoinParts));
            if !template.source.contains("tool_calls") {
                prober.shape.repairs.0.extend([CallsAsText, ResultsAsUser]);
            }
        }
        prober.shape
    })
}

#[derive(Clone)]
struct Prober<'a> {
    template: &'a Compiled,
    format: &'a Format,
    shape: Shape,
    has_tools: bool,
    variables: JsonObject,
    /// The schema of the one tool.
    parameters: Value,
}

impl Prober<'_> {
    fn find_tools(&mut self) -> bool {
        let is_likely = |name: &&str| name.ends_with("tools") || *name == "functions";
        let mut names: Vec<_> = self.template.names().filter(is_likely).collect();
        // Tools for Python would have the model write code.
        names.sort_by_key(|name| (*name != "tools", name.contains("python"), *name));
        let variables = names
            .iter()
            .flat_map(|name| [false, true].map(|as_text| ToolsPlace::Variable { name: name.to_string(), as_text }));
        for place in variables.chain([false, true].map(|as_text| ToolsPlace::SystemField { as_text })) {
            self.shape.tools = place;
            if self.keeps("user", &[]) {
                return true;
            }
        }
        self.shape.tools = ToolsPlace::Described;
        false
    }

    fn probe_roles(&mut self) {
        // Other repairs put in empty turns.
        self.mend("user+empty answer user", &[&[EmptyAsSpace(Speaker::User)]]);
        self.mend("user answer+empty user", &[&[EmptyAsSpace(Speaker::Answer)]]);
        self.mend("user user", &[&[MergeUsers]]);
        self.mend("user answer answer user", &[&[MergeAnswers]]);
        self.mend("system user", &[&[SystemAsUser]]);
        self.mend("answer user", &[&[UserFirst]]);
        self.mend("system answer user", &[&[UserFirst]]);
        self.mend("system", &[&[AddUser]]);
        self.mend("system system user", &[&[MergeSystems]]);
        self.mend("system user answer system user", &[&[LaterSystemAsUser]]);
        self.mend("system user system", &[&[LastSystemAsUser]]);
        self.mend("system user system answer user", &[&[LaterSystemAsUser]]);
        self.mend("user answer system user", &[&[OnlySystemAsUser]]);
        self.mend("system user answer", &[&[SystemIntoLastUser]]);
        self.mend("developer user", &[&[DeveloperAsSystem]]);
        self.mend("system developer user answer developer user", &[&[LaterDeveloperAsSystem]]);
        self.mend("user answer other", &[&[OtherRoleAsUser]]);
    }

    fn probe_calls(&mut self) {
        let contents: [&[Repair]; 3] = [&[], &[NullAsEmpty(Speaker::Calls)], &[ExplicitNull]];
        let calls: [&[Repair]; 4] = [&[], &[ArgumentsAsText], &[NamesInIds], &[NamesInIds, ArgumentsAsText]];
        let native: Vec<_> = calls.iter().flat_map(|calls| contents.map(|content| [calls, content].concat())).collect();
        let results: [&[Repair]; 3] = [&[], &[NameResults], &[ResultsAsUser]];
        let mut options = Vec::new();
        for calls in [&native[..], &[vec![CallsAsText]]] {
            options.extend(
                results.iter().flat_map(|results| calls.iter().map(move |calls| [&calls[..], results].concat())),
            );
        }
        self.mend("user call result", &Vec::from_iter(options.iter().map(Vec::as_slice)));
        // A template that knows no tools prints the role of a result only because it prints any.
        let prints_any_role = self
            .render("user answer other", &[])
            .is_some_and(|prompt| prompt.contains("narrator") && !prompt.contains("narrator: "));
        if prints_any_role && self.shape.tools == ToolsPlace::Described && self.shape.repairs.has(CallsAsText) {
            self.shape.repairs.0.push(ResultsAsUser);
        }
        // The arguments of the probes have no spaces.
        let [parsed, as_sent] =
            [&[][..], &[ArgumentsAsSent]].map(|more| self.render("user call result", more).unwrap_or_default());
        if as_sent != parsed && as_sent.replace(r#"{"key":""#, r#"{"key": ""#) == parsed {
            self.shape.repairs.0.push(ArgumentsAsSent);
        } else if parsed.contains("{'key': ") && as_sent.contains(r#"{"key":""#) {
            self.shape.repairs.0.push(ArgumentsAsText);
        }
        self.mend("system user call result", &[&[SystemIntoLastUser]]);
        self.mend("user call+empty result", &[&[EmptyAsNull]]);
        self.mend("user call+untyped result", &[&[AddCallType]]);
        self.mend("user call+cut result", &[&[WrapArguments]]);
        self.mend("user call+long_id result+long_id", &[&[NineLetterIds]]);
        self.mend("user call+two result result", &[&[OneCallInTurn]]);
        self.mend("user call+two+no_id result+no_id result+no_id", &[&[AddIds]]);
        self.mend("user call+number result+number", &[&[IdsAsText]]);
        self.mend("user call result user", &[&[Alternate]]);
        self.mend("system user call result system", &[&[LastSystemAsUser]]);
        self.mend("user call user", &[&[Alternate]]);
        self.mend("user call+words result", &[&[WordsBeforeCalls], &[CallsBesideWordsAsText]]);
        if !self.ends_as_without_words(&[]) && self.ends_as_without_words(&[WordsBeforeCalls]) {
            self.shape.repairs.0.push(WordsBeforeCalls);
        }
        self.mend("user call+words result answer user", &[&[WordsBeforeEarlierCalls], &[CallsBesideWordsAsText]]);
        self.mend("user answer call result", &[&[MergeAnswerAndCalls]]);
        self.mend("user call call result result", &[&[MergeAfterCalls]]);
        self.mend("user result user", &[&[OrphansAsUser]]);
    }

    /// Gemma 4's template puts the words after the result, and then closes the turn that the model is to continue.
    fn ends_as_without_words(&self, more: &[Repair]) -> bool {
        let ending = |chat: &str| {
            let (prompt, result) = (self.render(chat, more)?, messages(chat).1.pop()?);
            Some(prompt.rsplit_once(&result)?.1.to_owned())
        };
        self.keeps("user call+words result", more) && ending("user call+words result") == ending("user call result")
    }

    /// Templates that write schemas in a syntax of their own may know only the common parts.
    fn probe_schemas(&mut self) {
        let plain = self.parameters.clone();
        for part in SchemaPart::ALL {
            self.parameters = part.example(INSIDE);
            let shows = |more: &[Repair]| self.render("user", more).map(|prompt| prompt.contains(INSIDE));
            if shows(&[]) == Some(false) && shows(&[SchemaInDescription(part)]) == Some(true) {
                self.shape.repairs.0.push(SchemaInDescription(part));
            }
        }
        self.parameters = plain;
    }

    /// Most templates leave out the thinking of earlier turns, as the model was trained. That is not mended.
    fn probe_thinking(&mut self) {
        self.variables.extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), true.into())));
        let fields = THINKING_FIELDS.map(|name| [ThinkingField(name)]);
        let fields = fields.each_ref().map(|field| &field[..]);
        let has_field = self.mend("user call+thought result", &fields) || self.mend("user answer+thought", &fields);
        self.mend("user call+thought result", &[&[ThinkingIntoContent(Speaker::Calls)]]);
        if !has_field {
            self.mend("user answer+thought user", &[&[ThinkingIntoContent(Speaker::Answer)]]);
        }
        self.mend("user call+words+thought result", &[&[WordsIntoThinking]]);
        self.variables.clear();
    }

    fn probe_content(&mut self) {
        let chats = [
            (Speaker::System, "system+? user"),
            (Speaker::System, "system user answer system+? user"),
            (Speaker::User, "user+? answer user+?"),
            (Speaker::Answer, "user answer+? user"),
            (Speaker::Calls, "user call+? result"),
            (Speaker::Tool, "user call result+?"),
        ];
        for (speaker, chat) in chats {
            if !self.keeps(&chat.replace('?', "parts"), &[]) {
                self.shape.repairs.0.push(JoinParts(speaker));
            }
            self.mend(&chat.replace('?', "empty"), &[&[EmptyAsSpace(speaker)]]);
            self.mend(&chat.replace('?', "null"), &[&[NullAsEmpty(speaker)]]);
        }
    }

    /// Adopts the first of the `options` with which nothing is lost, unless none is needed. False if none helps.
    fn mend(&mut self, chat: &str, options: &[&[Repair]]) -> bool {
        let chosen = [&[][..]].into_iter().chain(options.iter().copied()).find(|option| self.keeps(chat, option));
        chosen.map(|repairs| self.shape.repairs.0.extend(repairs)).is_some()
    }

    fn keeps(&self, chat: &str, more: &[Repair]) -> bool {
        let (_, mut texts) = messages(chat);
        texts.extend(self.has_tools.then(|| TOOL.to_owned()));
        // That is a list of parts, printed where a text was expected.
        let is_garbled =
            |prompt: &str| prompt.replace([' ', '\n', '\\', '\'', '"'], "").contains(&format!("text,text:{WORD}"));
        self.render(chat, more)
            .is_some_and(|prompt| texts.iter().all(|text| prompt.contains(text)) && !is_garbled(&prompt))
    }

    fn render(&self, chat: &str, more: &[Repair]) -> Option<String> {
        let (messages, _) = messages(chat);
        let parameters = &self.parameters;
        let tools = [
            json!({"type": "function", "function": {"name": TOOL, "description": "A tool", "parameters": parameters}}),
        ];
        let ends_with_answer = messages.last().is_some_and(|last| last.role == Role::Assistant);
        let ending = if ends_with_answer { Ending::Open } else { Ending::NewTurn };
        let shape = Shape { repairs: self.shape.repairs.with(more), tools: self.shape.tools.clone() };
        let tools = self.has_tools.then_some(&tools[..]);
        let chat = Chat { messages: &messages, tools, variables: &self.variables, ending, images: None };
        shape.render(self.template, self.format, chat).ok()
    }
}

/// A chat, given as a word for each message with its traits after `+`, and the texts in it.
fn messages(chat: &str) -> (Vec<Message>, Vec<String>) {
    let (mut messages, mut texts, mut calls, mut results) = (Vec::new(), Vec::new(), 0, 0);
    for word in chat.split(' ') {
        let has = |name: &str| word.split('+').any(|it| it == name);
        texts.extend(has("thought").then(|| THOUGHT.to_owned()));
        let mut text = || {
            texts.push(format!("{WORD}{:02}", texts.len()));
            texts[texts.len() - 1].clone()
        };
        let id = |count: &mut u32| {
            *count += 1;
            let prefix = if has("long_id") { "call_from_elsewhere_" } else { "abcdefgh" };
            (!has("no_id")).then(|| if has("number") { Value::from(*count) } else { format!("{prefix}{count}").into() })
        };
        let mut message = match word.split('+').next().unwrap_or_default() {
            "call" => calling(Vec::from_iter((0..=usize::from(has("two"))).map(|_| {
                let arguments = format!(r#"{{"key":"{}{}"#, text(), if has("cut") { "" } else { "\"}" });
                let mut call = ToolCall::new(id(&mut calls), text(), arguments.into());
                call.extra.retain(|name, _| name != "type" || !has("untyped"));
                call
            }))),
            "result" => Message { tool_call_id: id(&mut results), ..Message::new(Role::Tool, "") },
            "answer" => Message::new(Role::Assistant, ""),
            "other" => Message::new(Role::Other("narrator".to_owned()), ""),
            role => Message::new(Role::named(role.to_owned()), ""),
        };
        message.reasoning = has("thought").then(|| THOUGHT.to_owned());
        message.content = match () {
            () if has("parts") => Content::Parts(vec![Piece::Text(text()), Piece::Text(text())]),
            () if has("empty") => Content::Text(String::new()),
            () if has("null") || has("call") && !has("words") => Content::Null,
            () => Content::Text(text()),
        };
        messages.push(message);
    }
    (messages, texts)
}
