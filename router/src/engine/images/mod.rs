//! The images of a request, from their URLs to their embeddings.
//!
//! First the shards say only which tokens each image becomes. That is quick, so a prompt that is too long is refused
//! before the vision tower runs.

mod cache;
mod data_url;
mod markdown;
mod tokens;

use std::{mem, sync::Arc, time::Instant};

use bytes::Bytes;
use cache::{CachedImage, ImageCache};
use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{Context, Digest, SHA256, digest};
use text_gen_proto::{EncodeImageResponse, ImageSupport};
pub use tokens::{Expansion, ImageTokens, Placement};

use super::{EncodeOptions, Engine, Error, Prompt, Reservation};
use crate::{
    chat::take_images,
    fetch::{self, FetchError, Fetcher},
    limits::Limits,
    metrics::METRICS,
    scheduler,
    shards::{CallError, PlacedImage, ReplicaInfo, span_of},
};

/// How many of one request's images are fetched at once, and how many are encoded. Other requests get turns in between.
const CONCURRENT_READS: usize = 4;
const CONCURRENT_ENCODINGS: usize = 2;

pub(super) struct Images {
    fetcher: Fetcher,
    cache: ImageCache,
}

/// An image of a request whose tokens are known.
pub(super) struct RequestImage {
    pub expansion: Arc<Expansion>,
    cached: Arc<CachedImage>,
    file: Bytes,
    /// For the files of all the request's images.
    _memory: Arc<Reservation>,
}

impl Images {
    pub fn new(limits: &Limits) -> Self {
        let flags = &limits.flags.images;
        let cache = ImageCache::new(flags.image_cache_size.map(|bytes| bytes as usize));
        Self { fetcher: Fetcher::new(flags, fetch::System::default()), cache }
    }
}

impl Engine {
    /// Takes the images out of a prompt, and leaves placeholders. Only requests with the same `salt` share an image's
    /// work, so that the time of a reply tells nobody what another has sent.
    pub(super) async fn read_images(
        &self,
        prompt: &mut Prompt,
        options: EncodeOptions,
        salt: Option<&str>,
    ) -> Result<Vec<RequestImage>, Error> {
        let (field, ReplicaInfo { limits, shard, .. }) = (options.field, &*self.info);
        let reads_markdown = options.markdown_images && (shard.images.is_some() || shard.has_unused_vision_tower);
        let (urls, memory) = match prompt {
            Prompt::Chat(chat) => {
                if limits.images.is_none() {
                    chat.leave_out_images_of_tools();
                }
                let urls = take_images(chat.pieces_mut());
                if urls.is_empty() {
                    return Ok(Vec::new());
                }
                let memory = self.prompt_memory.reserve(chat.size() + urls.iter().map(String::len).sum::<usize>())?;
                (urls, memory)
            }
            Prompt::Text(text) if reads_markdown && text.contains(markdown::OPENING) => {
                let (memory, text) = (self.prompt_memory.reserve(text.len())?, mem::take(text));
                let mut pieces = self.off_thread(text.len(), move || markdown::split(&text)).await;
                let urls = take_images(pieces.iter_mut());
                if urls.is_empty() {
                    *prompt = Prompt::Text(pieces[0].text().into());
                    return Ok(Vec::new());
                }
                *prompt = Prompt::Pieces(pieces);
                (urls, memory)
            }
            _ => return Ok(Vec::new()),
        };
        self.check_image_count(field, urls.len())?;
        let salt = digest(&SHA256, salt.unwrap_or_default().as_bytes());
        let reads =
            urls.into_iter().enumerate().map(|(index, url)| self.read_image(url, salt, (field, index), memory.clone()));
        stream::iter(Vec::from_iter(reads)).buffered(CONCURRENT_READS).try_collect().await
    }

    fn check_image_count(&self, field: &'static str, count: usize) -> Result<(), Error> {
        let (most, reason) = (self.info.limits.flags.images.max_images, &self.info.shard.no_images_reason);
        let problem = if most == 0 {
            "has an image, and the server runs with --max-images 0. Send only text".to_owned()
        } else if self.info.limits.images.is_none() {
            let reason = if reason.is_empty() { String::new() } else { format!(": {reason}") };
            format!("has an image, and this model takes none{reason}. Send only text")
        } else if count > most as usize {
            format!("must have at most {most} images. Given: {count}. --max-images sets that")
        } else {
            return Ok(());
        };
        Err(Error::invalid(field, problem))
    }

    async fn read_image(
        &self,
        url: String,
        salt: Digest,
        name: Name,
        memory: Arc<Reservation>,
    ) -> Result<RequestImage, Error> {
        let file = if data_url::is_one(&url) {
            let file = self.off_thread(url.len(), move || data_url::decode(&url)).await;
            file.map_err(|problem| unusable(name, problem))?
        } else {
            self.images.fetcher.fetch(&url, &|bytes| memory.extend(bytes)).await.map_err(|error| match error {
                FetchError::Unusable(problem) => unusable(name, problem),
                FetchError::NoRoom(error) => error,
            })?
        };
        let most = self.info.limits.flags.images.max_image_bytes as usize;
        fetch::check_size(file.len(), most).map_err(|problem| unusable(name, problem))?;
        let (file, hash) = self.off_thread(file.len(), move || hashed(file, salt)).await;
        let cached = self.images.cache.get(hash);
        let expand = || async {
            let EncodeImageResponse { replacement, rows, grid_width, .. } = self.ask_shards(&file, true, name).await?;
            if rows == 0 {
                return Err(unusable(name, "is too small for the model to see".to_owned()));
            }
            Ok(Arc::new(Expansion { replacement, rows: rows as usize, grid_width }))
        };
        let expansion = cached.expansion.get_or_try_init(expand).await?.clone();
        Ok(RequestImage { expansion, cached, file, _memory: memory })
    }

    /// How many of `room` tokens can follow a prompt, if some of its images have to be computed in one step.
    pub(super) fn room_beside_images(
        &self,
        field: &'static str,
        placements: &[Placement],
        prompt_length: usize,
        room: usize,
    ) -> Result<usize, Error> {
        let limits = &self.info.limits;
        let is_whole = limits.images.as_ref().is_some_and(|support| support.is_bidirectional);
        let lengths = placements.iter().filter(|_| is_whole).map(|it| (span_of(&it.positions).len(), it.index));
        let Some((length, index)) = lengths.max() else { return Ok(room) };
        let longest = limits.scheduler_config(&self.info.shard).longest_sequence(length, prompt_length + room.max(1));
        let flag = match () {
            () if length > limits.prefill_tokens as usize => "--max-batch-prefill-tokens",
            () if longest <= prompt_length => "--max-batch-total-tokens",
            () => return Ok(room.min(longest - prompt_length)),
        };
        Err(unusable((field, index), format!("has {length} tokens that must be computed in one step. Raise {flag}")))
    }

    /// Gives each image of a prompt its embeddings, and its key for the prefix cache.
    pub(super) async fn encode_images(
        &self,
        field: &'static str,
        images: &[RequestImage],
        placements: Vec<Placement>,
    ) -> Result<(Vec<Arc<PlacedImage>>, Vec<scheduler::Image>), Error> {
        let Some(support) = self.info.limits.images.as_ref().filter(|_| !placements.is_empty()) else {
            return Ok(Default::default());
        };
        let used = placements.iter().map(|placement| &images[placement.index]);
        let sizes = Vec::from_iter(used.map(|image| (&*image.cached, image.embedding_bytes(support))));
        self.images.cache.reserve(field, &sizes)?;
        let encodings = placements.iter().map(|it| self.encode_image(&images[it.index], (field, it.index), support));
        let encodings = stream::iter(Vec::from_iter(encodings)).buffer_unordered(CONCURRENT_ENCODINGS);
        encodings.try_collect::<()>().await?;
        METRICS.images.inc_by(placements.len() as u64);
        let place = |Placement { index, positions }| {
            let RequestImage { cached, expansion, .. } = &images[index];
            let is_bidirectional = support.is_bidirectional;
            let key = scheduler::Image { hash: cached.hash, positions: span_of(&positions), is_bidirectional };
            let embeddings = cache::held_embeddings(cached.clone());
            (Arc::new(PlacedImage { positions, grid_width: expansion.grid_width, embeddings }), key)
        };
        Ok(placements.into_iter().map(place).unzip())
    }

    async fn encode_image(&self, image: &RequestImage, name: Name, support: &ImageSupport) -> Result<(), Error> {
        let encode = || async {
            let began = Instant::now();
            let embeddings = self.ask_shards(&image.file, false, name).await?.embeddings;
            if embeddings.len() != image.embedding_bytes(support) {
                return Err(failed(name, "its embeddings do not match its tokens".to_owned()));
            }
            METRICS.image_encode_duration.observe(began.elapsed().as_secs_f64());
            Ok(embeddings)
        };
        image.cached.embeddings.get_or_try_init(encode).await.map(drop)
    }

    async fn ask_shards(&self, file: &Bytes, only_tokens: bool, name: Name) -> Result<EncodeImageResponse, Error> {
        self.replicas.calls.encode_image(file, only_tokens).await.map_err(|error| match error {
            CallError::Refused(why) => unusable(name, format!("cannot be used: {why}")),
            CallError::Failed(why) => failed(name, why),
        })
    }

    async fn off_thread<T: Send + 'static>(&self, bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.pool.run(bytes, work).await.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl RequestImage {
    fn embedding_bytes(&self, support: &ImageSupport) -> usize {
        self.expansion.rows * support.row_width as usize * size_of::<f32>()
    }
}

fn hashed(file: Vec<u8>, salt: Digest) -> (Bytes, [u8; 32]) {
    let mut context = Context::new(&SHA256);
    context.update(salt.as_ref());
    context.update(&file);
    let hash = context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes");
    (file.into(), hash)
}

/// The field of the prompt, and the image's index in it.
type Name = (&'static str, usize);

fn unusable((field, index): Name, problem: String) -> Error {
    Error::invalid(field, format!("image {} {problem}", index + 1))
}

fn failed((_, index): Name, why: String) -> Error {
    let error = Error::Generation(format!("image {} could not be encoded: {why}", index + 1));
    METRICS.requests.inc();
    METRICS.count_failure("generation");
    tracing::error!("{error}");
    error
}
