//! The ways in which a history can be reshaped for a template that would refuse or drop a part of it.

use super::schemas::SchemaPart;
use crate::chat::{Message, Role};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Repair {
    /// The template fails without variables that transformers does not set, such as the date.
    DefaultVariables,
    /// It reads content only as a list of parts.
    ContentAsParts,
    JoinParts(Speaker),
    NullAsEmpty(Speaker),
    EmptyAsSpace(Speaker),

    DeveloperAsSystem,
    LaterDeveloperAsSystem,
    OtherRoleAsUser,
    SystemAsUser,
    /// For those at the start.
    MergeSystems,
    /// For one that follows a turn, in a chat that began with another.
    LaterSystemAsUser,
    /// The same, if it is the last message.
    LastSystemAsUser,
    /// For one that follows a turn, in a chat that has no other.
    OnlySystemAsUser,
    /// The template adds the system prompt to the user's message, and only if that is the last.
    SystemIntoLastUser,
    MergeUsers,
    MergeAnswers,
    /// For a turn with calls that follows an answer.
    MergeAnswerAndCalls,
    /// For a turn of the assistant that follows one with calls.
    MergeAfterCalls,
    UserFirst,
    /// For a chat with no message of the user.
    AddUser,
    /// Apart from calls and results, user and assistant have to take turns.
    Alternate,

    /// The template drops `tool_calls`.
    CallsAsText,
    /// It drops either the calls or the words beside them.
    CallsBesideWordsAsText,
    WordsBeforeCalls,
    /// The same, but only once the assistant has answered.
    WordsBeforeEarlierCalls,
    /// It takes either thinking or words beside a call.
    WordsIntoThinking,
    /// It shows calls only beside a content that is `none`.
    ExplicitNull,
    EmptyAsNull,
    OneCallInTurn,
    AddCallType,
    ArgumentsAsText,
    /// It copies arguments that are a string, so they can stay as the model wrote them.
    ArgumentsAsSent,
    /// It needs an object, also for arguments that are not JSON.
    WrapArguments,
    AddIds,
    IdsAsText,
    NineLetterIds,
    /// It shows a call's id and not its name, which the id has to hold.
    NamesInIds,
    NameResults,
    ResultsAsUser,
    /// For a result whose call is not in the history.
    OrphansAsUser,

    /// It leaves this part out of a tool's schema.
    SchemaInDescription(SchemaPart),

    /// It reads thinking from this field.
    ThinkingField(&'static str),
    /// It has no such field, and takes thinking between the model's tags.
    ThinkingIntoContent(Speaker),
}

/// Templates treat the content of each of these in a place of its own.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Speaker {
    System,
    User,
    Answer,
    Calls,
    Tool,
}

impl Speaker {
    pub const ALL: [Self; 5] = [Self::System, Self::User, Self::Answer, Self::Calls, Self::Tool];

    pub fn of(message: &Message) -> Self {
        match message.role {
            Role::System | Role::Developer => Self::System,
            Role::User | Role::Other(_) => Self::User,
            Role::Assistant if message.tool_calls.is_empty() => Self::Answer,
            Role::Assistant => Self::Calls,
            Role::Tool => Self::Tool,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Repairs(pub Vec<Repair>);

impl Repairs {
    pub fn has(&self, repair: Repair) -> bool {
        self.0.contains(&repair)
    }

    pub fn with(&self, more: &[Repair]) -> Self {
        Self([&self.0, more].concat())
    }

    /// These, and all that it takes to leave only turns of user and assistant, with text.
    pub fn plainest(&self) -> Self {
        use Repair::*;
        let roles =
            [DeveloperAsSystem, OtherRoleAsUser, MergeSystems, LaterSystemAsUser, LastSystemAsUser, OnlySystemAsUser];
        let turns = [UserFirst, AddUser, MergeUsers, MergeAnswers, CallsAsText, ResultsAsUser, OrphansAsUser];
        self.with(&roles).with(&turns).with(&Speaker::ALL.map(JoinParts)).with(&Speaker::ALL.map(NullAsEmpty))
    }
}
