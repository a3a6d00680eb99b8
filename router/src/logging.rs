//! One flat JSON object a line on standard output, which the launcher reads and formats.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

pub fn init() {
    let filter = filter(&std::env::var("LOG_LEVEL").unwrap_or_default());
    // Complaining about a closed pipe, once the launcher has died, would panic on another closed pipe.
    let subscriber = tracing_subscriber::fmt().log_internal_errors(false).json().flatten_event(true);
    let subscriber = subscriber.with_span_list(false).with_file(true).with_line_number(true);
    drop(subscriber.with_env_filter(filter).try_init());
}

/// `setting` is a level or a `tracing` filter. A level alone leaves the libraries quiet: they log every HTTP/2 frame.
fn filter(setting: &str) -> EnvFilter {
    let ours = |level: LevelFilter| EnvFilter::new(format!("{},text_gen_router={level}", level.min(LevelFilter::WARN)));
    match setting.trim().to_ascii_lowercase().as_str() {
        "" => ours(LevelFilter::INFO),
        "warning" => ours(LevelFilter::WARN),
        word => match word.parse() {
            Ok(level) => ours(level),
            Err(_) => EnvFilter::try_new(setting).unwrap_or_else(|_| ours(LevelFilter::INFO)),
        },
    }
}
