//! Which model is served, and what is changed about it.

use std::{ffi::OsString, path::PathBuf};

use clap::{
    Args,
    builder::{BoolishValueParser, NonEmptyStringValueParser},
};

#[derive(Debug, Args)]
pub struct ModelFlags {
    /// A model on the Hugging Face Hub, or a folder
    #[arg(long, env, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    pub model_id: String,
    /// A branch, tag or commit of a Hub model [default: main]
    #[arg(long, env)]
    revision: Option<String>,
    /// A Hub id, folder or tokenizer.json to take the tokenizer from [default: the model]
    #[arg(long, env, value_name = "TOKENIZER")]
    tokenizer_id: Option<String>,
    /// A file that replaces tokenizer_config.json, and so the chat template
    #[arg(long, env, value_name = "FILE")]
    tokenizer_config_path: Option<PathBuf>,
    /// Where downloads are kept [default: the Hub's usual cache]
    #[arg(long, env, value_name = "FOLDER")]
    huggingface_hub_cache: Option<PathBuf>,
    /// Read the weight files from here, and only the config and the tokenizer from the model
    #[arg(long, env, value_name = "FOLDER")]
    weights_cache_override: Option<PathBuf>,
    /// Run the Python code that comes with the model. Read it first, and pin it with --revision
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub trust_remote_code: bool,
    /// Stretch the rotary positions in this way, in place of the model's own [default: linear, if there is a factor]
    #[arg(long, env, value_name = "KIND", value_parser = ["linear", "dynamic"], ignore_case = true)]
    rope_scaling: Option<String>,
    /// How many times longer that makes the context [default: 1]
    #[arg(long, env, value_name = "FACTOR", value_parser = factor)]
    rope_factor: Option<f64>,
    /// Only false is taken: weights are served in 16 or 32 bits
    #[arg(long, env, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "true")]
    quantize: Option<String>,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor: &f64| *factor > 0.0 && factor.is_finite()).ok_or("it must be a number above 0")
}

impl ModelFlags {
    /// As `text_gen.children prepare` takes them, with the model last.
    pub fn arguments(&self) -> Vec<OsString> {
        let has_rope = self.rope_scaling.is_some() || self.rope_factor.is_some();
        let rope_scaling = has_rope.then(|| self.rope_scaling.as_deref().unwrap_or("linear").to_ascii_lowercase());
        let options: [(&str, Option<OsString>); 7] = [
            ("--revision=", self.revision.as_ref().map(Into::into)),
            ("--tokenizer-id=", self.tokenizer_id.as_ref().map(Into::into)),
            ("--tokenizer-config-path=", self.tokenizer_config_path.as_ref().map(Into::into)),
            ("--huggingface-hub-cache=", self.huggingface_hub_cache.as_ref().map(Into::into)),
            ("--weights-cache-override=", self.weights_cache_override.as_ref().map(Into::into)),
            ("--rope-scaling=", rope_scaling.map(Into::into)),
            ("--rope-factor=", self.rope_factor.map(|factor| factor.to_string().into())),
        ];
        let options = options.into_iter().filter_map(|(flag, value)| Some(OsString::from_iter([flag.into(), value?])));
        let trust = self.trust_remote_code.then(|| "--trust-remote-code".into());
        options.chain(trust).chain(["--".into(), self.model_id.clone().into()]).collect()
    }

    /// The one place that knows TGI's names of formats.
    pub(super) fn check_quantize(&self) -> Result<(), String> {
        let Some(format) = &self.quantize else { return Ok(()) };
        let (name, why) = match format.to_ascii_lowercase().as_str() {
            "false" => return Ok(()),
            // Up to v0.6 it was a switch for 8-bit bitsandbytes.
            "true" => ("bitsandbytes", "text-gen cannot quantize weights as it loads them"),
            "bitsandbytes" | "bitsandbytes-nf4" | "bitsandbytes-fp4" | "eetq" | "fp8" => {
                (format.as_str(), "text-gen cannot quantize weights as it loads them")
            }
            "awq" | "gptq" | "marlin" | "exl2" | "compressed-tensors" => {
                (format.as_str(), "text-gen cannot read quantized checkpoints")
            }
            _ => (format.as_str(), "there is no such format"),
        };
        Err(format!(
            "--quantize {name} (or QUANTIZE) is not supported: {why}. Leave it out, and give a model in float32, \
             float16 or bfloat16"
        ))
    }
}

#[cfg(test)]
mod tests {
    use crate::flags::flags;

    #[test]
    fn a_rope_factor_alone_means_linear() {
        let arguments = |line| flags(line).model.arguments();
        assert_eq!(arguments(""), ["--", "m"]);
        assert_eq!(arguments("--rope-factor 2.5"), ["--rope-scaling=linear", "--rope-factor=2.5", "--", "m"]);
        assert_eq!(arguments("--rope-scaling Dynamic"), ["--rope-scaling=dynamic", "--", "m"]);
    }

    #[test]
    fn every_format_but_false_is_refused_by_name() {
        assert_eq!(flags("--quantize false").model.check_quantize(), Ok(()));
        for (line, name) in [("--quantize --port 1", "bitsandbytes"), ("--quantize awq", "awq"), ("--quantize=x", "x")]
        {
            assert!(flags(line).model.check_quantize().unwrap_err().starts_with(&format!("--quantize {name} ")));
        }
    }
}
