//! The flags as `text_gen.children` takes them.

use std::ffi::OsString;

use text_gen_control::Otlp;

use super::Config;

impl Config {
    /// For `prepare`, with the model last.
    pub fn check_arguments(&self) -> Vec<OsString> {
        let limits = &self.limits;
        let options = [
            ("--max-input-tokens", limits.max_input_tokens),
            ("--max-total-tokens", limits.max_total_tokens),
            ("--cache-tokens", limits.max_batch_total_tokens),
            ("--slots", Some(limits.slots())),
        ];
        let options = options.into_iter().filter_map(|(flag, value)| Some(format!("{flag}={}", value?)));
        let options = options.chain(self.common_arguments()).chain(self.log_environment.then(|| "--env".into()));
        options.map(OsString::from).chain(self.model.arguments()).collect()
    }

    /// For `serve`, but for those that differ by rank or by host.
    pub fn shard_arguments(&self) -> Vec<String> {
        let mut arguments = self.common_arguments();
        if let Some(Otlp { endpoint, service_name }) = &self.otlp {
            arguments.extend([format!("--otlp-endpoint={endpoint}"), format!("--otlp-service-name={service_name}")]);
        }
        arguments
    }

    fn common_arguments(&self) -> Vec<String> {
        let shards = &self.shards;
        let mut arguments = vec![format!("--world-size={}", shards.count), format!("--device={}", shards.device)];
        arguments.extend(shards.dtype.as_ref().map(|dtype| format!("--dtype={dtype}")));
        arguments.extend(self.quantize.map(|format| format!("--quantize={format}")));
        arguments.extend(self.model.trust_remote_code.then(|| "--trust-remote-code".into()));
        arguments.extend(self.gpu.arguments());
        arguments
    }
}
