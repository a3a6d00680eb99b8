//! Checks of single fields. An error names the field, its limit and the value given.

use std::fmt::Debug;

use super::Error;

pub fn require<T: Copy + Debug>(
    field: &'static str,
    value: Option<T>,
    rule: &str,
    holds: impl Fn(T) -> bool,
) -> Result<Option<T>, Error> {
    match value {
        Some(value) if !holds(value) => Err(Error::invalid(field, format!("must be {rule}. Given: {value:?}"))),
        _ => Ok(value),
    }
}

pub fn within(field: &'static str, value: Option<i64>, min: u32, max: u32) -> Result<Option<u32>, Error> {
    let range = i64::from(min)..=i64::from(max);
    Ok(require(field, value, &format!("from {min} to {max}"), |value| range.contains(&value))?
        .map(|value| value as u32))
}

/// Judges a number after rounding, as the shards will see it.
pub fn real(
    field: &'static str,
    value: Option<f64>,
    default: f32,
    rule: &str,
    holds: fn(f32) -> bool,
) -> Result<f32, Error> {
    let value = require(field, value, rule, |value| (value as f32).is_finite() && holds(value as f32))?;
    Ok(value.map_or(default, |value| value as f32))
}

/// At most `most` strings, none of them empty or longer than `max_bytes`.
pub fn strings(field: &'static str, strings: &[String], most: usize, max_bytes: usize) -> Result<(), Error> {
    if strings.len() > most {
        return Err(Error::invalid(field, format!("must have at most {most} strings. Given: {}", strings.len())));
    }
    if strings.iter().any(String::is_empty) {
        return Err(Error::invalid(field, "cannot hold an empty string"));
    }
    let longest = strings.iter().map(String::len).max();
    require(field, longest, &format!("strings of at most {max_bytes} bytes"), |bytes| bytes <= max_bytes).map(drop)
}

/// Returns the ids sorted, and each once.
pub fn token_ids(field: &'static str, ids: &[u32], vocab_size: u32) -> Result<Vec<u32>, Error> {
    let mut ids = ids.to_vec();
    ids.sort_unstable();
    ids.dedup();
    require(field, ids.last().copied(), &format!("token ids below {vocab_size}"), |id| id < vocab_size)?;
    Ok(ids)
}
