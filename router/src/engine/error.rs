//! The ways in which a request can fail. Each API gives them its own status and shape.

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("Input validation error: `{field}` {problem}")]
    Validation { field: &'static str, problem: String },
    /// The request would be valid with a shorter prompt. Agents compact their history on this.
    #[error("Input validation error: `{field}` {problem}")]
    ContextLength { field: &'static str, problem: String, overflow: Overflow },
    /// Both are in MiB.
    #[error(
        "Input validation error: the request may take {needs} MiB of memory, and the server has only {limit} for it. \
         Send less at once, or give the server more memory"
    )]
    TooLarge { needs: usize, limit: usize },
    #[error("Input validation error: there is no model or adapter {0:?}. GET /v1/models lists them")]
    UnknownModel(String),
    #[error("Template error: {0}")]
    Template(String),
    #[error("Tool error: {0}")]
    Tool(String),
    #[error("Model is overloaded: {0}. Try again shortly")]
    Overloaded(String),
    #[error("Model is not available: {stage}")]
    Unavailable { stage: String },
    #[error("Request failed during generation: {0}")]
    Generation(String),
}

/// In tokens of the prompt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Overflow {
    /// A prompt that is far too long is counted only in part.
    pub given: u32,
    pub most: u32,
}

impl Error {
    /// `problem` continues a sentence that starts with the field's name.
    pub fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        Self::Validation { field, problem: problem.into() }
    }

    pub fn context_length(field: &'static str, problem: String, given: usize, most: usize) -> Self {
        Self::ContextLength { field, problem, overflow: Overflow { given: given as u32, most: most as u32 } }
    }

    pub fn repeated(field: &'static str) -> Self {
        Self::invalid(field, "has another value elsewhere in the request. Leave one out")
    }

    pub fn replaced(field: &'static str, other: &str) -> Self {
        Self::invalid(field, format!("is not supported. Use `{other}`"))
    }

    /// Refuses the first of these fields that is in use. They would change the output, so they cannot be ignored.
    pub fn refuse_any(fields: impl IntoIterator<Item = (&'static str, bool)>) -> Result<(), Self> {
        match fields.into_iter().find(|(_, is_used)| *is_used) {
            Some((field, _)) => Err(Self::invalid(field, "is not supported. Leave it out")),
            None => Ok(()),
        }
    }

    /// TGI's `error_type`, by which its clients choose an exception.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Validation { .. } | Self::ContextLength { .. } | Self::TooLarge { .. } | Self::UnknownModel(_) => {
                "validation"
            }
            Self::Template(_) => "template_error",
            Self::Tool(_) => "tool_error",
            Self::Overloaded(_) => "overloaded",
            Self::Unavailable { .. } => "unavailable",
            Self::Generation(_) => "generation",
        }
    }
}
