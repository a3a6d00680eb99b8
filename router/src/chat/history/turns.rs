//! Fits the roles of a history, and their order, to a template.
//!
//! What becomes of a message depends on those before it wherever that is possible. So a longer history gives a prompt
//! that begins with the shorter one's, and finds it in the prefix cache.

use std::{collections::HashMap, mem};

use serde_json::json;

use super::repair::{Repair::*, Repairs, Speaker};
use crate::chat::{Compiled, Content, JsonObject, Message, Role};

const GAP: &str = "\n\n";

pub fn fit_roles(messages: Vec<Message>, repairs: &Repairs, template: &Compiled) -> Vec<Message> {
    // A template that prints any role would show the model one that it has never seen.
    let knows_developer = template.quotes("developer") && !repairs.has(DeveloperAsSystem);
    let (mut fitted, mut has_begun, mut has_system) = (Vec::<Message>::new(), false, false);
    let mut known = HashMap::new();
    let count = messages.len();
    for (at, mut message) in messages.into_iter().enumerate() {
        if message.role == Role::Developer
            && (!knows_developer || !fitted.is_empty() && repairs.has(LaterDeveloperAsSystem))
        {
            message.role = Role::System;
        }
        let is_instruction = Speaker::of(&message) == Speaker::System;
        let as_user = match (has_system, at + 1 == count) {
            (false, _) => OnlySystemAsUser,
            (true, false) => LaterSystemAsUser,
            (true, true) => LastSystemAsUser,
        };
        match (&message.role, fitted.last_mut()) {
            (Role::System, _) if repairs.has(SystemAsUser) || has_begun && repairs.has(as_user) => {
                message.role = Role::User
            }
            (Role::System, Some(last)) if !has_begun && repairs.has(MergeSystems) => {
                merge(last, message);
                continue;
            }
            (Role::Other(name), _)
                if repairs.has(OtherRoleAsUser)
                    && !*known.entry(name.clone()).or_insert_with(|| knows(template, name)) =>
            {
                let label = format!("{name}: ");
                message.text_mut().insert_str(0, &label);
                message.role = Role::User;
            }
            _ => {}
        }
        (has_begun, has_system) = (has_begun || !is_instruction, has_system || is_instruction);
        fitted.push(message);
    }
    fitted
}

/// Whether it is one of the template's own roles, such as `observation`.
fn knows(template: &Compiled, role: &str) -> bool {
    const SHOWN: &str = "A text of this role";
    let chat = [("user", "Hello"), ("assistant", "Hello"), (role, SHOWN)]
        .map(|(role, text)| json!({"role": role, "content": text}));
    template.quotes(role) && template.render(chat.into(), JsonObject::new(), false).is_ok_and(|it| it.contains(SHOWN))
}

/// Joins the neighbours for which `should` holds.
pub fn merge_where(messages: Vec<Message>, should: impl Fn(Speaker, Speaker) -> bool) -> Vec<Message> {
    let mut merged: Vec<Message> = Vec::new();
    for message in messages {
        match merged
            .last_mut()
            .filter(|last| last.role == message.role && should(Speaker::of(last), Speaker::of(&message)))
        {
            Some(last) => merge(last, message),
            None => merged.push(message),
        }
    }
    merged
}

fn merge(first: &mut Message, mut second: Message) {
    if !second.text().is_empty() {
        first.append(GAP, &second.text());
    }
    if let Some(more) = second.reasoning {
        let reasoning = first.reasoning.get_or_insert_default();
        reasoning.extend([if reasoning.is_empty() { "" } else { GAP }, &more]);
    }
    first.tool_calls.append(&mut second.tool_calls);
}

/// Adds the empty turns that a template insists on.
pub fn fit_order(mut messages: Vec<Message>, repairs: &Repairs) -> Vec<Message> {
    let first = messages.iter().take_while(|message| Speaker::of(message) == Speaker::System).count();
    let lacks_user = repairs.has(AddUser) && messages.iter().all(|message| message.role != Role::User);
    if lacks_user
        || repairs.has(UserFirst) && messages.get(first).is_some_and(|message| message.role == Role::Assistant)
    {
        messages.insert(first, Message::new(Role::User, ""));
    }
    if repairs.has(Alternate) {
        let mut last = None;
        for message in mem::take(&mut messages) {
            let speaker = Speaker::of(&message);
            if matches!(speaker, Speaker::User | Speaker::Answer) && last.replace(speaker) == Some(speaker) {
                messages.push(Message::new(if speaker == Speaker::User { Role::Assistant } else { Role::User }, ""));
            }
            messages.push(message);
        }
    }
    if repairs.has(SystemIntoLastUser)
        && messages.first().is_some_and(|message| message.role == Role::System)
        && let Some(at) =
            messages.iter().rposition(|message| message.role == Role::User).filter(|at| at + 1 < messages.len())
    {
        messages[at].content = Content::Text(format!("{}{GAP}{}", messages[0].text(), messages[at].text()));
        messages.remove(0);
    }
    messages
}
