//! One agent, from its start through the API server's exec to its end.

use std::time::Duration;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Api, api::AttachParams};
use kubernetes::api::describe;
use model::report::NodeProblem;
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::mpsc,
    time::timeout,
};
use wire::{
    line::append_json,
    protocol::{MAX_MESSAGE, Message, Order, PROTOCOL, Request},
};

use super::Trouble;

const CONTAINER: &str = "agent";
const BUFFER: usize = 32 << 10;
const MAX_COMPLAINT: u64 = 2048;
/// Longer than the API server takes to give up on a kubelet.
const EXEC_PATIENCE: Duration = Duration::from_secs(45);

pub enum Event {
    /// With its text, if a recording needs that.
    Said(Message, Vec<u8>),
    /// A message that only a later release knows.
    Unknown,
    /// A line that is damaged.
    Garbled,
    Warning(String),
    /// The connection has closed. Whether that is trouble depends on what came before.
    Ended(Trouble),
}

pub struct Link {
    pub index: usize,
    pub pods: Api<Pod>,
    pub pod: String,
    pub request: Request,
    pub keeps_text: bool,
    pub events: mpsc::Sender<(usize, Event)>,
}

impl Link {
    pub async fn run(self, orders: mpsc::Receiver<Order>) {
        let trouble = self.talk(orders).await;
        self.tell(Event::Ended(trouble)).await;
    }

    async fn tell(&self, event: Event) {
        // The receiver goes only when kptrace ends.
        let _ = self.events.send((self.index, event)).await;
    }

    async fn talk(&self, orders: mpsc::Receiver<Order>) -> Trouble {
        let request = serde_json::to_string(&self.request).unwrap_or_default();
        let streams = AttachParams::default().container(CONTAINER).stdin(true).max_stdout_buf_size(BUFFER);
        let mut process =
            match timeout(EXEC_PATIENCE, self.pods.exec(&self.pod, ["kptrace", "agent", &request], &streams)).await {
                Ok(Ok(process)) => process,
                Ok(Err(error)) => return refusal(&error),
                Err(_) => return Trouble::new(NodeProblem::Down, "its kubelet does not answer"),
            };
        let (Some(stdin), Some(stdout), Some(stderr), Some(status)) =
            (process.stdin(), process.stdout(), process.stderr(), process.take_status())
        else {
            return Trouble::new(NodeProblem::Failed, "the exec has no streams");
        };
        let hearing = async { tokio::try_join!(self.read_messages(stdout), self.read_complaints(stderr)) };
        let heard = tokio::select! {
            heard = hearing => heard,
            never = write_orders(stdin, orders) => never,
        };
        match heard {
            Err(trouble) => trouble,
            Ok((_, Some(error))) => Trouble::new(NodeProblem::Failed, error),
            Ok((has_greeted, None)) => ending(status.await, has_greeted),
        }
    }

    /// Returns whether the agent said hello.
    async fn read_messages(&self, stdout: impl AsyncRead + Unpin) -> Result<bool, Trouble> {
        let (mut stdout, mut line, mut has_greeted) = (BufReader::with_capacity(BUFFER, stdout), Vec::new(), false);
        while read_line(&mut stdout, &mut line, MAX_MESSAGE as u64).await {
            if line.len() == MAX_MESSAGE {
                return Err(Trouble::new(NodeProblem::Failed, "its agent sent a line that is too long"));
            }
            let message = Message::parse(&line);
            match message.as_ref().ok().and_then(Option::as_ref) {
                Some(Message::Hello { protocol, version }) if *protocol != PROTOCOL => {
                    let own = env!("CARGO_PKG_VERSION");
                    let reason = format!("it runs kptrace {version:.40}, which cannot work with this one, {own}");
                    return Err(Trouble::new(NodeProblem::Version, reason));
                }
                Some(Message::Hello { .. }) if !has_greeted => has_greeted = true,
                _ if !has_greeted => {
                    return Err(Trouble::new(NodeProblem::Failed, "what answers there is not kptrace's agent"));
                }
                _ => {}
            }
            let text = if self.keeps_text { line.clone() } else { Vec::new() };
            let event = match message {
                Ok(Some(message)) => Event::Said(message, text),
                Ok(None) => Event::Unknown,
                Err(_) => Event::Garbled,
            };
            self.tell(event).await;
        }
        Ok(has_greeted)
    }

    /// Returns the error with which the agent ended.
    async fn read_complaints(&self, stderr: impl AsyncRead + Unpin) -> Result<Option<String>, Trouble> {
        let (mut stderr, mut line, mut error) = (BufReader::new(stderr), Vec::new(), None);
        while read_line(&mut stderr, &mut line, MAX_COMPLAINT).await {
            let text = String::from_utf8_lossy(line.trim_ascii());
            let text = text.strip_prefix("kptrace: ").unwrap_or(&text);
            match text.strip_prefix("error: ") {
                Some(words) => error = Some(words.into()),
                None if text.is_empty() || error.is_some() => {}
                None => self.tell(Event::Warning(text.trim_start_matches("warning: ").into())).await,
            }
        }
        Ok(error)
    }
}

async fn read_line(source: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>, limit: u64) -> bool {
    line.clear();
    line.shrink_to(BUFFER);
    source.take(limit).read_until(b'\n', line).await.is_ok_and(|length| length > 0)
}

/// Never ends: what the agent has still to say is wanted whatever becomes of its stdin.
async fn write_orders<T>(mut stdin: impl AsyncWrite + Unpin, mut orders: mpsc::Receiver<Order>) -> T {
    while let Some(order) = orders.recv().await {
        let mut line = Vec::new();
        if append_json(&order, &mut line).is_err() || stdin.write_all(&line).await.is_err() {
            break;
        }
    }
    std::future::pending().await
}

fn refusal(error: &kube::Error) -> Trouble {
    let problem = match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => NodeProblem::Forbidden,
        // The API server could not reach the kubelet.
        kube::Error::Api(status) if status.code >= 500 => NodeProblem::Down,
        kube::Error::Api(status) if status.code == 404 => NodeProblem::NoAgent,
        _ => NodeProblem::Failed,
    };
    Trouble::new(problem, describe(error))
}

/// Since Kubernetes 1.30 the API server accepts the WebSocket first, and only then calls the kubelet.
fn ending(status: Option<Status>, has_greeted: bool) -> Trouble {
    let Some(status) = status else { return Trouble::new(NodeProblem::Down, "the connection to it has closed") };
    let message = status.message.as_deref().unwrap_or("its agent has ended");
    let problem = match status.reason.as_deref() {
        None | Some("NonZeroExitCode") => NodeProblem::Failed,
        _ if has_greeted || message.contains("dial") => NodeProblem::Down,
        _ if message.contains("Forbidden") || message.contains("Unauthorized") => NodeProblem::Forbidden,
        _ => NodeProblem::Failed,
    };
    // The URL in it repeats the whole request.
    let cause = message.rsplit_once("\": ").filter(|_| problem == NodeProblem::Down);
    Trouble::new(problem, cause.map_or(message, |(_, cause)| cause))
}
