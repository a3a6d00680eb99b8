//! The log's line for each request that is refused. Its rate is bounded, and it holds nothing that the client wrote.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    mem,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::http::StatusCode;

use crate::request_id::RequestId;

/// For each status apart, so that a flood of one hides no other.
const BURST_LINES: f64 = 100.0;
const LINES_A_SECOND: f64 = 5.0;
/// How long after a line was left out the log says how many were.
const SUMMARY_DELAY: Duration = Duration::from_secs(1);

static BUCKETS: Mutex<BTreeMap<StatusCode, Bucket>> = Mutex::new(BTreeMap::new());

/// Why a request was refused, in the server's own words. A reply's message will not do, as it may quote the request.
#[derive(Debug, Clone)]
pub struct Reason(Cow<'static, str>);

impl Reason {
    pub fn new(text: impl Into<Cow<'static, str>>) -> Self {
        Self(text.into())
    }
}

/// `route` is the pattern that the path matched. A request whose head could not be read has neither that nor an id.
pub fn log(status: StatusCode, reason: Option<&Reason>, route: Option<&str>, id: Option<&RequestId>) {
    if is_within_rate(status) {
        let reason = reason.map(|reason| &*reason.0).or(status.canonical_reason()).unwrap_or_default();
        let request_id = id.map(RequestId::as_str);
        tracing::warn!(status = status.as_u16(), route, request_id, "Refused: {reason}");
    }
}

fn is_within_rate(status: StatusCode) -> bool {
    let (mut buckets, now) = (buckets(), Instant::now());
    let bucket = buckets.entry(status).or_insert(Bucket { lines: BURST_LINES, filled: now, left_out: 0 });
    if bucket.take(now) {
        return true;
    }
    bucket.left_out += 1;
    if bucket.left_out == 1 {
        tokio::spawn(summarize(status));
    }
    false
}

async fn summarize(status: StatusCode) {
    tokio::time::sleep(SUMMARY_DELAY).await;
    let count = buckets().get_mut(&status).map(|bucket| mem::take(&mut bucket.left_out));
    tracing::warn!(status = status.as_u16(), count, "More requests were refused than are logged one by one");
}

fn buckets() -> MutexGuard<'static, BTreeMap<StatusCode, Bucket>> {
    BUCKETS.lock().expect("nothing panics under this lock")
}

/// A token bucket.
struct Bucket {
    lines: f64,
    filled: Instant,
    left_out: u64,
}

impl Bucket {
    fn take(&mut self, now: Instant) -> bool {
        let earned = (now - mem::replace(&mut self.filled, now)).as_secs_f64() * LINES_A_SECOND;
        self.lines = (self.lines + earned).min(BURST_LINES);
        let has_line = self.lines >= 1.0;
        self.lines -= f64::from(has_line);
        has_line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_logged_and_then_a_few_lines_a_second() {
        let start = Instant::now();
        let mut bucket = Bucket { lines: BURST_LINES, filled: start, left_out: 0 };
        let mut lines_at = |second| (0..1000).filter(|_| bucket.take(start + Duration::from_secs(second))).count();
        assert_eq!([lines_at(0), lines_at(2), lines_at(3600)], [100, 10, 100]);
    }
}
