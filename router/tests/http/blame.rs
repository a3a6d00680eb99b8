//! Which requests are blamed for the loss of a group, and when the server itself is.

use std::time::Duration;

use serde_json::Value;
use text_gen_control::{Cause, Timeouts, Verdict, Verdict::*};

use crate::{
    client::{Call, until},
    rig::{Rig, TIMEOUTS, ask, flags},
    shard::FATAL,
};

async fn last_event(call: Call) -> Value {
    call.remaining_events().await.pop().unwrap()
}

/// Waits for a loss, and brings new shards.
async fn recover(rig: &mut Rig, cause: Cause) -> Verdict {
    let (_, verdict) = rig.loss_by(cause).await;
    rig.revive().await;
    verdict
}

/// Returns how many crashes it took.
async fn recover_until_blamed(rig: &mut Rig) -> usize {
    let mut verdicts = Vec::new();
    while verdicts.last() != Some(&Blamed) {
        verdicts.push(recover(rig, Cause::Crash).await);
        assert!(verdicts.len() < 20, "{verdicts:?}");
    }
    assert!(!verdicts[1..].contains(&Unexplained), "{verdicts:?} spends more than one restart");
    verdicts.len()
}

fn fatal(name: impl ToString) -> Value {
    ask(&format!("{}{FATAL}", name.to_string()), 50)
}

async fn probes(rig: &Rig) -> [u16; 2] {
    [rig.get("/health").await.0, rig.get("/live").await.0]
}

#[tokio::test]
async fn only_the_request_that_crashes_twice_alone_fails_and_so_does_its_repeat() {
    let mut rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.clone().write_owned().await;
    let before = rig.open("/generate_stream", ask("before", 60)).await;
    let poison = rig.open("/generate_stream", fatal("abcde")).await;
    let twin = rig.open("/generate_stream", fatal("abcde")).await;
    let after = rig.open("/generate_stream", ask("after", 60)).await;
    drop(brake);

    recover_until_blamed(&mut rig).await;
    let events = poison.remaining_events().await;
    assert!(events.len() == 6 && events[5]["error"].as_str().unwrap().contains("crashed twice"), "{events:?}");
    assert!(last_event(twin).await["error"].as_str().unwrap().contains("has crashed the shards before"));
    assert_eq!(last_event(before).await["generated_text"], "before".repeat(10));
    assert_eq!(last_event(after).await["generated_text"], "after".repeat(12));

    let steps = rig.shards[0].step_count();
    let (status, body) = rig.post("/generate_stream", fatal("abcde")).await;
    assert!(status == 424 && body["error"].as_str().unwrap().contains("has crashed the shards before"), "{body}");
    assert_eq!(rig.shards[0].step_count(), steps);
    assert_eq!(rig.post("/generate", ask(&format!("abcde{FATAL}"), 3)).await.0, 200);
}

#[tokio::test]
async fn suspects_are_tried_by_halves() {
    for position in [0, 13, 31] {
        let mut rig = Rig::ready(flags()).await;
        let brake = rig.shards[0].brake.clone().write_owned().await;
        let mut streams = Vec::new();
        for index in 0..32 {
            streams.push(
                rig.open("/generate_stream", if index == position { fatal("abcde") } else { ask("ab", 40) }).await,
            );
        }
        drop(brake);
        assert_eq!(
            [recover(&mut rig, Cause::Crash).await, recover(&mut rig, Cause::Crash).await],
            [Unexplained, Suspected]
        );
        let first_quarantine = rig.shards[0].clone();
        assert!(recover_until_blamed(&mut rig).await <= 6);
        // The warm-up has two steps.
        assert_eq!(first_quarantine.steps.lock().unwrap()[2].admissions.len(), 16);
        assert!(last_event(streams.remove(position)).await["error"].is_string());
        for stream in streams {
            assert_eq!(last_event(stream).await["generated_text"], "ab".repeat(20));
        }
        assert_eq!(probes(&rig).await, [200; 2]);
    }
}

#[tokio::test]
async fn neither_a_kill_nor_a_broken_connection_is_blamed_on_a_request() {
    for cause in [Cause::External, Cause::Unknown] {
        let mut rig = Rig::ready(flags()).await;
        // Only the launcher's word tells this from a crash: it comes at the same position every time.
        let _stream = rig.open("/generate_stream", fatal("ab")).await;
        for _ in 0..15 {
            assert_eq!(recover(&mut rig, cause).await, Unexplained);
        }
        assert_eq!(probes(&rig).await, [200; 2]);
    }
}

#[tokio::test]
async fn a_step_that_hangs_counts_against_its_requests() {
    let mut rig = Rig::with_timeouts(flags(), Timeouts { step: Some(Duration::from_secs(1)), ..TIMEOUTS }).await;
    rig.send_model().await;
    rig.revive().await;
    let _brake = rig.shards[0].brake.clone().write_owned().await;
    let _stream = rig.open("/generate_stream", fatal("")).await;
    assert_eq!(
        [recover(&mut rig, Cause::Unknown).await, recover(&mut rig, Cause::Crash).await],
        [Unexplained, Suspected]
    );
}

#[tokio::test]
async fn a_client_that_gives_up_on_each_fatal_request_spends_one_restart() {
    let mut rig = Rig::ready(flags()).await;
    for name in 0..5 {
        let stream = rig.open("/generate_stream", fatal(name)).await;
        assert_eq!(rig.loss_by(Cause::Crash).await.1, if name == 0 { Unexplained } else { Suspected });
        stream.leave().await;
        rig.revive().await;
    }
}

#[tokio::test]
async fn three_blamed_requests_in_a_row_fail_the_probes_until_one_succeeds() {
    let mut rig = Rig::ready(flags()).await;
    for round in 0..2 {
        for name in 0..3 {
            assert_eq!(probes(&rig).await, [200; 2]);
            let call = rig.call("/generate", fatal(10 * round + name)).await;
            assert_eq!(recover_until_blamed(&mut rig).await, 4);
            assert_eq!(call.reply().await.0, 424);
        }
        assert_eq!(probes(&rig).await, [503; 2]);
        assert!(rig.get("/live").await.1["stage"].as_str().unwrap().starts_with("broken"));
        assert_eq!(rig.post("/generate", ask("ab", 2)).await.0, 200);
        until(async || probes(&rig).await == [200; 2]).await;
    }
}

#[tokio::test]
async fn many_requests_that_all_crash_fail_the_probes_as_soon() {
    let mut rig = Rig::ready(flags()).await;
    let brake = rig.shards[0].brake.clone().write_owned().await;
    let mut streams = Vec::new();
    for name in 10..42 {
        streams.push(rig.open("/generate_stream", fatal(name)).await);
    }
    drop(brake);
    for _ in 0..12 {
        recover(&mut rig, Cause::Crash).await;
    }
    assert_eq!(probes(&rig).await, [503; 2]);
}
