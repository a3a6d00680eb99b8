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
    model_id: String,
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
    /// Round the weights to int8 or int4 as they load. TGI's bitsandbytes formats and eetq map onto these
    #[arg(long, env, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "true")]
    quantize: Option<String>,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor: &f64| *factor > 0.0 && factor.is_finite()).ok_or("it must be a number above 0")
}

impl ModelFlags {
    /// Those that only the check takes, with the model last.
    pub(super) fn arguments(&self) -> Vec<OsString> {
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
        options.chain(["--".into(), self.model_id.clone().into()]).collect()
    }

    /// The one place that knows TGI's names of formats.
    pub(super) fn quantize(&self, warnings: &mut Vec<String>) -> Result<Option<&'static str>, String> {
        let Some(name) = self.quantize.as_deref().map(str::to_ascii_lowercase) else { return Ok(None) };
        // Up to v0.6 it was a switch for 8-bit bitsandbytes.
        let name = if name == "true" { "bitsandbytes" } else { &name };
        let refuse = |why| {
            Err(format!(
                "--quantize {name} (or QUANTIZE) is not supported: {why}. Give a model in float32, float16 or \
                 bfloat16, and pass --quantize int8 or int4, or leave it out"
            ))
        };
        let format = match name {
            "false" => return Ok(None),
            "int8" | "bitsandbytes" | "eetq" => "int8",
            "int4" | "bitsandbytes-nf4" | "bitsandbytes-fp4" => "int4",
            "fp8" => return refuse("text-gen has no 8-bit floating-point format"),
            "awq" | "gptq" | "marlin" | "exl2" | "compressed-tensors" => {
                return refuse("text-gen cannot read quantized checkpoints");
            }
            _ => return refuse("there is no such format"),
        };
        if name != format {
            warnings.push(format!(
                "--quantize {name} is served as {format}, which has as many bits but rounds differently"
            ));
        }
        Ok(Some(format))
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
    fn formats_of_tgi_are_mapped_aloud_or_refused_by_name() {
        for (line, format, notes) in [
            ("", None, 0),
            ("--quantize false", None, 0),
            ("--quantize int8", Some("int8"), 0),
            ("--quantize INT4", Some("int4"), 0),
            ("--quantize --port 1", Some("int8"), 1),
            ("--quantize bitsandbytes", Some("int8"), 1),
            ("--quantize eetq", Some("int8"), 1),
            ("--quantize bitsandbytes-nf4", Some("int4"), 1),
            ("--quantize bitsandbytes-fp4", Some("int4"), 1),
        ] {
            let mut warnings = Vec::new();
            assert_eq!((flags(line).model.quantize(&mut warnings), warnings.len()), (Ok(format), notes), "{line}");
        }
        for name in ["fp8", "awq", "x"] {
            let refusal = flags(&format!("--quantize={name}")).model.quantize(&mut Vec::new()).unwrap_err();
            assert!(refusal.starts_with(&format!("--quantize {name} ")));
        }
    }
}
