//! Images, from a request to the rows that the shards get. To a fake shard a file is a text, with a row for each letter.

use std::{fs, time::Duration};

use serde_json::{Value, json};
use text_gen_control::{Command, Images, Limits, Report, Timeouts};
use text_gen_proto::{ImageSupport, StartResponse};

use crate::{
    client::until,
    rig::{Rig, TIMEOUTS, ask, flags},
    shard::{FakeShard, IMAGE, IMAGE_ID, SLOW, facts, words},
};

/// It shows only the user's images, as most do.
const TEMPLATE: &str = "{% for message in messages %}{{ message.role }}:\
    {% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
    {% if part.type == 'text' %}{{ part.text }}{% elif message.role == 'user' %}[<image>]{% endif %}\
    {% endfor %}{% endif %};{% endfor %}";

fn seeing(is_bidirectional: bool) -> StartResponse {
    let [placeholder, before, after] = [IMAGE, "[", "]"].map(String::from);
    let images = ImageSupport { placeholder, before, after, token_id: IMAGE_ID, row_width: 1, is_bidirectional };
    StartResponse { images: Some(images), vocab_size: IMAGE_ID + 1, ..facts() }
}

async fn serving(limits: Limits, shard: StartResponse) -> Rig {
    let mut rig = Rig::new(Limits { max_batch_prefill_tokens: Some(16), ..limits }).await;
    fs::write(rig.directory.join("chat_template.jinja"), TEMPLATE).unwrap();
    rig.command(Command::Model(rig.write_model(vec![IMAGE.to_owned()]))).await;
    start(&mut rig, shard).await;
    rig
}

async fn start(rig: &mut Rig, shard: StartResponse) {
    rig.send_group(vec![Ok(shard); 2]).await;
    assert!(matches!(rig.report().await, Report::Ready(_)));
    *rig.shards[0].script.lock().unwrap() = Some("seen".to_owned());
}

fn part(file: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": format!("data:,{file}")}})
}

fn chat(parts: Value) -> Value {
    json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
}

/// The last prompt, with `#` for the image token, and the rows of embeddings since the last call.
fn received(shard: &FakeShard) -> (String, String) {
    let letter = |id| if id == IMAGE_ID { '#' } else { char::from(id as u8) };
    let prompt = words(&shard.admissions().pop().unwrap().tokens).into_iter().map(letter).collect();
    let steps = std::mem::take(&mut *shard.steps.lock().unwrap());
    (prompt, steps.iter().flat_map(|step| words(&step.image_embeddings)).map(letter).collect())
}

async fn assert_receives(rig: &Rig, path: &str, body: Value, prompt: &str, rows: &str) {
    let (status, reply) = rig.post(path, body).await;
    assert_eq!(status, 200, "{reply}");
    assert_eq!(received(&rig.shards[0]), (prompt.to_owned(), rows.to_owned()));
}

async fn assert_refuses(rig: &Rig, body: Value, why: &str) {
    let (status, reply) = rig.post(if body["inputs"].is_null() { "/v1/chat/completions" } else { "/" }, body).await;
    assert!(matches!(status, 400 | 422) && reply.to_string().contains(why), "{reply}");
}

fn encoded(rig: &Rig) -> Vec<String> {
    rig.shards[0].calls.lock().unwrap().clone()
}

#[tokio::test]
async fn each_chunk_gets_its_rows_and_an_image_is_encoded_once_for_each_salt() {
    let rig = serving(flags(), seeing(false)).await;
    let body = |last: &str| ask(&format!("0123456789![](data:,abcdefgh) ![](x) ![](data:,{last})."), 1);
    let prompt = "0123456789[########] ![](x) [######].";
    assert_receives(&rig, "/generate", body("ijklmn"), prompt, "abcdefghijklmn").await;
    // The second block has the other image's first rows, so only the first is a hit.
    assert_receives(&rig, "/generate", body("ijkXYZ"), prompt, "fghijkXYZ").await;
    assert_receives(&rig, "/generate", body("ijklmn"), prompt, "lmn").await;
    assert_eq!(encoded(&rig).len(), 3);
    let mut salted = body("ijklmn");
    salted["cache_salt"] = json!("tenant");
    assert_receives(&rig, "/generate", salted, prompt, "abcdefghijklmn").await;
    assert_eq!(encoded(&rig).len(), 5);
}

#[tokio::test]
async fn a_text_cannot_pass_for_an_image() {
    let rig = serving(flags(), seeing(false)).await;
    let body = chat(json!([{"type": "text", "text": "<image>\u{FDD1}0;"}, part("ab")]));
    let mark: String = "\u{FDD1}".bytes().map(char::from).collect();
    assert_receives(&rig, "/v1/chat/completions", body, &format!("user:<image>{mark}0;[##];"), "ab").await;
    assert_receives(&rig, "/generate", ask("<image>![](data:,cd)", 1), "<image>[##]", "cd").await;
}

#[tokio::test]
async fn an_image_that_the_template_would_drop_is_written_out() {
    let rig = serving(flags(), seeing(false)).await;
    let messages = json!([{"role": "system", "content": [part("a")]}, {"role": "user", "content": [part("bc")]}]);
    let body = json!({"messages": messages, "max_tokens": 1});
    assert_receives(&rig, "/v1/chat/completions", body, "system:[#];user:[##];", "abc").await;

    let image = json!({"type": "image", "source": {"type": "url", "url": "data:,shot"}});
    let messages = json!([
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]},
    ]);
    assert_eq!(rig.post("/v1/messages", json!({"messages": messages, "max_tokens": 1})).await.0, 200);
    let (prompt, rows) = received(&rig.shards[0]);
    assert!(prompt.contains("[####]") && rows == "shot", "{prompt}");
}

#[tokio::test]
async fn truncation_drops_an_image_whole_and_does_not_encode_it() {
    let rig = serving(flags(), seeing(false)).await;
    let body = json!({"inputs": "![](data:,abcd)![](data:,ef)", "parameters": {"truncate": 7, "max_new_tokens": 1}});
    assert_receives(&rig, "/generate", body, "][##]", "ef").await;
    assert_eq!(encoded(&rig), ["ef"]);
}

#[tokio::test]
async fn what_is_past_a_limit_is_refused_before_the_tower_runs() {
    let images = Images { max_images: 2, max_image_bytes: 60, image_cache_size: Some(80), ..Images::default() };
    let rig = serving(Limits { images, max_input_tokens: Some(50), ..flags() }, seeing(true)).await;
    let long = |letters| part(&"x".repeat(letters));
    for (parts, why) in [
        (json!([part("a"), part("b"), part("c")]), "at most 2 images"),
        (json!([part("a"), long(61)]), "image 2 has more than 60 bytes"),
        (json!([long(60)]), "at most 50 tokens"),
        (json!([long(17)]), "Raise --max-batch-prefill-tokens"),
        (json!([long(16), long(15)]), "--image-cache-size"),
        (json!([part("a"), part("")]), "image 2 cannot be used: it is empty"),
        (json!([{"type": "image_url", "image_url": format!("https://{}/a.png", rig.address)}]), "not a public host"),
        (json!([{"type": "image_url", "image_url": "photo.png"}]), "neither a `data:` URL"),
    ] {
        assert_refuses(&rig, chat(parts), why).await;
    }
    assert!(encoded(&rig).is_empty());
}

#[tokio::test]
async fn only_to_a_plain_text_model_is_markdown_text() {
    let markdown = || ask("![](data:,a)", 1);
    let rig = serving(flags(), facts()).await;
    assert_refuses(&rig, chat(json!([part("a")])), "this model takes none").await;
    assert_receives(&rig, "/generate", markdown(), "![](data:,a)", "").await;
    let no_images_reason = "a file is missing".to_owned();
    let rig = serving(flags(), StartResponse { no_images_reason, has_unused_vision_tower: true, ..facts() }).await;
    assert_refuses(&rig, markdown(), "a file is missing").await;
    let rig = serving(Limits { images: Images { max_images: 0, ..Images::default() }, ..flags() }, seeing(false)).await;
    assert_refuses(&rig, markdown(), "--max-images 0").await;
}

#[tokio::test]
async fn text_goes_on_beside_an_encoding_which_survives_the_loss_of_its_shards() {
    let mut rig = serving(flags(), seeing(false)).await;
    let shard = rig.shards[0].clone();
    let _slow = shard.call_brake.write().await;
    let waiting = rig.call("/generate", ask("![](data:,ab)", 4)).await;
    until(async || shard.calls.lock().unwrap().len() == 1).await;
    assert_eq!(rig.post("/generate", ask("a", 4)).await.1["generated_text"], "seen");
    shard.crash.notify_one();
    rig.loss().await;
    start(&mut rig, seeing(false)).await;
    assert_eq!(waiting.reply().await.0, 200);
    assert_eq!(received(&rig.shards[0]), ("[##]".to_owned(), "ab".to_owned()));
}

#[tokio::test]
async fn shards_that_leave_an_image_unanswered_are_lost_and_its_request_is_not() {
    let mut rig = Rig::with_timeouts(flags(), Timeouts { call: Duration::from_secs(2), ..TIMEOUTS }).await;
    rig.command(Command::Model(rig.write_model(vec![IMAGE.to_owned()]))).await;
    start(&mut rig, seeing(false)).await;
    let _frozen = rig.shards[0].call_brake.clone().write_owned().await;
    let waiting = rig.call("/generate", ask(&format!("![](data:,{SLOW})"), 1)).await;
    assert_eq!(rig.loss().await.failure.why, "an image has had no answer for 2 s");
    start(&mut rig, seeing(false)).await;
    assert_eq!(waiting.reply().await.0, 200);
    assert_eq!(received(&rig.shards[0]), ("[####]".to_owned(), SLOW.to_owned()));
}
