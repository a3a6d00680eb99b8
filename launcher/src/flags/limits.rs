//! Checks the limits against each other. `text_gen_control::Limits` declares them.

use clap::Args;
use text_gen_control::{Limits, parsers::positive};

#[derive(Debug, Args)]
pub struct LimitFlags {
    /// The older name of --max-input-tokens
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_input_length: Option<u32>,
    #[command(flatten)]
    limits: Limits,
}

pub fn resolve(LimitFlags { max_input_length, limits }: LimitFlags) -> Result<Limits, String> {
    let (input_flag, input) = match (limits.max_input_tokens, max_input_length) {
        (Some(_), Some(_)) => {
            return Err("--max-input-length is the older name of --max-input-tokens. Set only one of them".into());
        }
        (None, Some(length)) => ("--max-input-length", Some(length)),
        (tokens, None) => ("--max-input-tokens", tokens),
    };
    // The cache is not compared with these here: with sliding windows, a request may be longer than it.
    if let Some((input, total)) = input.zip(limits.max_total_tokens).filter(|(input, total)| input >= total) {
        return Err(format!(
            "{input_flag} ({input}) must be less than --max-total-tokens ({total}), to leave room for output"
        ));
    }
    Ok(Limits { max_input_tokens: input, ..limits })
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use crate::flags::{flags, try_flags};

    #[test]
    fn a_limit_that_leaves_no_room_for_a_request_is_refused() {
        for (flag, least) in [
            ("--max-concurrent-requests", 1),
            ("--max-batch-size", 1),
            ("--max-batch-prefill-tokens", 1),
            ("--max-input-tokens", 1),
            ("--max-total-tokens", 2),
            ("--max-batch-total-tokens", 2),
        ] {
            assert!(try_flags(&format!("{flag} {least}")).is_ok(), "{flag}");
            let refusal = try_flags(&format!("{flag} {}", least - 1)).unwrap_err();
            assert!(refusal.kind() == ErrorKind::ValueValidation && refusal.to_string().contains(flag), "{refusal}");
        }
    }

    #[test]
    fn grammars_are_supported_unless_disabled() {
        let supported = |line| flags(line).limits.limits.grammar_support;
        assert!(supported("") && !supported("--disable-grammar-support"));
    }

    #[test]
    fn limits_may_touch_but_not_cross() {
        let resolve = |line| flags(line).resolve(Vec::new()).map(|config| config.limits.max_input_tokens);
        assert_eq!(resolve("--max-input-length 63 --max-total-tokens 64 --max-batch-total-tokens 32"), Ok(Some(63)));
        for line in ["--max-input-tokens 64 --max-total-tokens 64", "--max-input-tokens 8 --max-input-length 8"] {
            let message = resolve(line).unwrap_err();
            assert!(line.split(' ').step_by(2).all(|flag| message.contains(flag)), "{message}");
        }
    }
}
