//! The kinds of value that flags take.

use std::time::Duration;

use clap::builder::{RangedI64ValueParser, TypedValueParser};

pub fn positive() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

pub fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("it must be above 0 and at most 1")
}

/// A token of the prompt, and one of output.
pub fn room_for_a_request() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(2..)
}

pub fn finite(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number: &f32| number.is_finite()).ok_or("it must be a number")
}

/// Clients choose an adapter by it, and it appears in replies and in the log.
pub fn adapter_name(text: &str) -> Result<String, &'static str> {
    let is_fit = (1..=1024).contains(&text.len()) && text.trim() == text && !text.contains(char::is_control);
    is_fit.then(|| text.to_owned()).ok_or("must have 1 to 1024 bytes, with no control character or space at its ends")
}

pub fn seconds(least: i64) -> impl TypedValueParser<Value = Duration> {
    clap::value_parser!(u32).range(least..).map(|count| Duration::from_secs(count.into()))
}
