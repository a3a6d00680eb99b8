//! The service's two calls, each as a value that another thread answers.

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use text_gen_proto::{RunRequest, StartRequest, StartResponse, StepResult, shard_server::Shard};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status, Streaming};

pub enum Call {
    Start(Start),
    Run(Run),
}

pub struct Start {
    pub request: StartRequest,
    reply: oneshot::Sender<Result<StartResponse, Status>>,
}

impl Start {
    /// An error is a refusal, in words that are fit to show to the user.
    pub fn answer(self, outcome: Result<StartResponse, String>) {
        drop(self.reply.send(outcome.map_err(Status::failed_precondition)));
    }
}

/// The router's pipeline bounds what the two channels hold. Dropping `results` ends the call.
pub struct Run {
    /// Ends when the router has closed its stream, or is gone.
    pub requests: mpsc::UnboundedReceiver<RunRequest>,
    pub results: mpsc::UnboundedSender<StepResult>,
}

pub struct Reception(pub mpsc::UnboundedSender<Call>);

#[tonic::async_trait]
impl Shard for Reception {
    type RunStream = BoxStream<'static, Result<StepResult, Status>>;

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<StartResponse>, Status> {
        let (reply, outcome) = oneshot::channel();
        self.0.send(Call::Start(Start { request: request.into_inner(), reply })).map_err(|_| ending())?;
        outcome.await.map_err(|_| ending())?.map(Response::new)
    }

    async fn run(&self, request: Request<Streaming<RunRequest>>) -> Result<Response<Self::RunStream>, Status> {
        let ((inbox, requests), (results, mut outbox)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        self.0.send(Call::Run(Run { requests, results })).map_err(|_| ending())?;
        let mut arriving = request.into_inner();
        // Reads ahead, so that the next step is there when the last one ends.
        let reading = tokio::spawn(async move {
            while let Some(request) = arriving.message().await?
                && inbox.send(request).is_ok()
            {}
            Ok(())
        });
        // A message that cannot be read ends the call with the reason, which the router reports.
        let fault = stream::once(reading).filter_map(async |outcome| outcome.ok()?.err().map(Err));
        Ok(Response::new(stream::poll_fn(move |context| outbox.poll_recv(context)).map(Ok).chain(fault).boxed()))
    }
}

fn ending() -> Status {
    Status::unavailable("The shard is ending")
}
