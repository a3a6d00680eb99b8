//! The router over real HTTP and gRPC, with fake shards for what real ones cannot show on demand: exact step counts,
//! chosen tokens and broken streams.

mod adapters;
mod blame;
mod chat;
mod client;
mod flow;
mod grammar;
mod images;
mod lifecycle;
mod recovery;
mod replies;
mod rig;
mod shard;
mod speculation;
mod stops;
