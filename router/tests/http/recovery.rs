//! Groups that die, hang and come back.

use std::time::Duration;

use serde_json::{Value, json};
use text_gen_control::{Command, Group, Limits, Report, Timeouts};
use text_gen_proto::StartResponse;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, UnixStream},
};

use crate::{
    client::{Call, in_time, until},
    rig::{Rig, TIMEOUTS, ask, flags},
    shard::{facts, words},
};

async fn last_event(call: Call) -> Value {
    call.remaining_events().await.pop().unwrap()
}

#[tokio::test]
async fn every_kind_of_open_request_outlives_any_rank() {
    for rank in 0..2 {
        let mut rig = Rig::ready(Limits { max_batch_size: Some(3), ..flags() }).await;
        let pattern = json!({"grammar": {"type": "regex", "value": "(abc){600}!"}});
        let mut streams = [
            rig.open("/generate_stream", ask("running", 2100)).await,
            rig.open("/generate_stream", json!({"inputs": "x", "parameters": pattern})).await,
        ];
        for stream in &mut streams {
            assert_eq!(stream.event().await.unwrap()["index"], 1);
        }
        let _brake = rig.shards[0].brake.clone().write_owned().await;
        let whole = rig.call("/generate", ask("whole", 10)).await;
        let queued = rig.open("/generate_stream", ask("queued", 6)).await;
        rig.shards[rank].crash.notify_one();

        let loss = rig.loss().await;
        assert_eq!(loss.failure.what, format!("The router lost shard {rank}"));
        assert_eq!(rig.get("/health").await.0, 200);
        let late = rig.open("/generate_stream", ask("late", 4)).await;
        rig.open("/generate_stream", ask("gone", 4)).await.leave().await;
        rig.revive().await;

        for (stream, text) in streams.into_iter().zip(["running".repeat(300), "abc".repeat(600) + "!"]) {
            let events = stream.remaining_events().await;
            assert!(events.iter().zip(2..).all(|(event, index)| event["index"] == index));
            assert_eq!(events.last().unwrap()["generated_text"], text);
        }
        assert_eq!(whole.reply().await, (200, json!({"generated_text": "wholewhole"})));
        assert_eq!(last_event(queued).await["generated_text"], "queued");
        assert_eq!(last_event(late).await["generated_text"], "late");
        let admissions = rig.shards[0].admissions();
        assert!(admissions.iter().any(|admit| words(&admit.tokens).len() > admit.prompt_length as usize));
        assert!(admissions.iter().all(|admit| words(&admit.tokens)[0] != u32::from(b'g')));
    }
}

#[tokio::test]
async fn a_step_that_hangs_loses_its_group_and_health_fails_after_the_grace() {
    let timeouts = Timeouts { step: Some(Duration::from_secs(1)), recovery: Duration::from_millis(100), ..TIMEOUTS };
    let mut rig = Rig::with_timeouts(flags(), timeouts).await;
    rig.send_model().await;
    rig.revive().await;
    let _brake = rig.shards[0].brake.clone().write_owned().await;
    let stream = rig.open("/generate_stream", ask("ab", 4)).await;
    assert_eq!(rig.loss().await.failure.why, "a step has had no answer for 1 s");
    until(async || rig.get("/health").await.1["stage"] == "restarting the shards").await;
    assert_eq!(rig.get("/live").await.0, 200);
    rig.revive().await;
    assert_eq!(rig.get("/health").await.0, 200);
    assert_eq!(last_event(stream).await["generated_text"], "abab");
}

#[tokio::test]
async fn a_remote_shard_that_falls_silent_is_told_from_one_that_closes() {
    let mut rig = Rig::new(flags()).await;
    rig.send_model().await;
    rig.send_group(vec![Ok(facts())]).await;
    rig.report().await;
    for (closes, why) in [(true, "It closed the connection."), (false, "It has answered no ping for 5 s.")] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addresses = vec![format!("http://{}", listener.local_addr().unwrap())];
        rig.command(Command::Group(Group { id: 1, addresses, tls: None })).await;
        let (mut network, _) = in_time(listener.accept()).await.unwrap();
        let mut shard = UnixStream::connect(rig.directory.join("shard-1-0")).await.unwrap();
        tokio::select! {
            report = rig.report() => assert!(matches!(report, Report::Ready(_)), "{report:?}"),
            ended = copy_bidirectional(&mut network, &mut shard) => panic!("{ended:?}"),
        }
        let _kept = (!closes).then_some(network);
        assert_eq!(rig.loss().await.failure.why, why);
    }
}

#[tokio::test]
async fn a_later_group_must_be_like_the_first() {
    let mut rig = Rig::ready(flags()).await;
    rig.shards[0].crash.notify_one();
    rig.loss().await;
    for other in
        [StartResponse { pool_blocks: vec![1023], ..facts() }, StartResponse { dtype: "float16".into(), ..facts() }]
    {
        rig.send_group(vec![Ok(other)]).await;
        assert_eq!(rig.failure().await.what, "The new shards differ from the first ones");
        assert_eq!(rig.shards[0].start.lock().unwrap().as_ref().unwrap().cache_tokens, Some(1024 * 16));
    }
}

#[tokio::test]
async fn when_the_launcher_gives_up_each_open_request_ends_once() {
    let mut rig = Rig::ready(flags()).await;
    let _brake = rig.shards[0].brake.clone().write_owned().await;
    let whole = rig.call("/generate", ask("whole", 100)).await;
    until(async || rig.shards[0].admissions().len() == 2).await;
    let native = rig.open("/generate_stream", ask("running", 100)).await;
    let openai = rig.open("/v1/completions", json!({"prompt": "queued", "stream": true})).await;
    rig.command(Command::Abort("no more".to_owned())).await;

    let message = "Request failed during generation: no more";
    let error = json!({"error": message, "error_type": "generation"});
    assert_eq!(whole.reply().await, (424, error.clone()));
    assert_eq!(native.remaining_events().await, [error]);
    let events = openai.remaining_events().await;
    assert_eq!((&events[0]["error"]["message"], &events[1..]), (&json!(message), &[json!("[DONE]")][..]));
}

#[tokio::test]
async fn requests_follow_their_prefix_until_its_replica_is_clearly_busier_and_move_when_it_dies() {
    let mut rig = Rig::ready(flags()).await;
    let first = rig.shards[0].clone();
    rig.send_replica(1, vec![Ok(facts())]).await;
    assert!(matches!(rig.report().await, Report::Ready(ready) if ready.group == 1));
    let second = rig.shards[0].clone();
    let counts = || [&first, &second].map(|shard| shard.admissions().len() - 1);

    // With the first replica busy, a new prefix goes to the second.
    let brake = first.brake.clone().write_owned().await;
    let other = rig.open("/generate_stream", ask("other", 1)).await;
    let prompt = "a long prefix that fills some blocks of the cache";
    assert_eq!(rig.post("/generate", ask(prompt, 1)).await.0, 200);
    drop(brake);
    other.remaining_events().await;
    assert_eq!(rig.post("/generate", ask(prompt, 1)).await.0, 200);
    assert_eq!(counts(), [1, 2]);

    let _brake = second.brake.clone().write_owned().await;
    let mut held = Vec::new();
    for _ in 0..4 {
        held.push(rig.open("/generate_stream", ask(prompt, 6)).await);
    }
    assert_eq!(rig.post("/generate", ask(prompt, 1)).await.0, 200);
    assert_eq!(counts()[0], 2);

    second.crash.notify_one();
    assert_eq!(rig.loss().await.group, 1);
    for stream in held {
        assert_eq!(last_event(stream).await["generated_text"], "a long");
    }
}
