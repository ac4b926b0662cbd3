//! One agent, from its start through the API server's exec to its end.

use std::time::Duration;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Api, api::AttachParams};
use kubernetes::{Client, api::describe};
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

use super::{Trouble, command::Printed, relay::Relay};

const CONTAINER: &str = "agent";
const BUFFER: usize = 32 << 10;
const MAX_COMPLAINT: u64 = 4096;
const MAX_OUTPUT: u64 = 16 << 20;
/// Longer than the API server takes to give up on a kubelet.
const EXEC_PATIENCE: Duration = Duration::from_secs(45);

type Stdout = Box<dyn AsyncRead + Send + Unpin>;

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
    pub client: Client,
    pub namespace: String,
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
        match self.exec(&[], orders, |stdout| self.read_messages(stdout)).await {
            Err(trouble) => trouble,
            Ok((_, Some(error), _)) => Trouble::new(NodeProblem::Failed, error),
            Ok((has_greeted, None, status)) => ending(status, has_greeted),
        }
    }

    /// Has the agent run a command in place of tracing.
    pub async fn print(self, command: &[String]) -> Result<Printed, Trouble> {
        let read = async |stdout: Stdout| {
            let mut output = Vec::new();
            match stdout.take(MAX_OUTPUT).read_to_end(&mut output).await {
                Ok(length) if (length as u64) < MAX_OUTPUT => Ok(String::from_utf8_lossy(&output).into_owned()),
                Ok(_) => Err(Trouble::new(NodeProblem::Failed, format!("it printed over {} MiB", MAX_OUTPUT >> 20))),
                Err(error) => Err(Trouble::new(NodeProblem::Down, error.to_string())),
            }
        };
        let (output, error, status) = self.exec(command, mpsc::channel(1).1, read).await?;
        match (status.as_ref().and_then(exit_status), error) {
            (_, Some(error)) if error.starts_with("unexpected argument") => {
                Err(Trouble::new(NodeProblem::Version, format!("its kptrace is too old for this command ({error})")))
            }
            (Some(status), error) => Ok(Printed { output, status, error, messages: Vec::new() }),
            (None, _) => Err(ending(status, false)),
        }
    }

    /// Gives what `read` makes of the agent's output, the error with which it ended, and the exec's status.
    async fn exec<T, Reading: Future<Output = Result<T, Trouble>>>(
        &self,
        command: &[String],
        orders: mpsc::Receiver<Order>,
        read: impl FnOnce(Stdout) -> Reading,
    ) -> Result<(T, Option<String>, Option<Status>), Trouble> {
        let mut words =
            vec!["kptrace".into(), "agent".into(), serde_json::to_string(&self.request).unwrap_or_default()];
        words.extend(command.first().map(|_| "--".into()).into_iter().chain(command.iter().cloned()));
        let streams = AttachParams::default().container(CONTAINER).stdin(true);
        let streams = streams.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let mut process = match timeout(EXEC_PATIENCE, pods.exec(&self.pod, words, &streams)).await {
            Ok(process) => process.map_err(|error| refusal(&error))?,
            Err(_) => return Err(Trouble::new(NodeProblem::Down, "its kubelet does not answer")),
        };
        let (Some(stdin), Some(stdout), Some(stderr), Some(status)) =
            (process.stdin(), process.stdout(), process.stderr(), process.take_status())
        else {
            return Err(Trouble::new(NodeProblem::Failed, "the exec has no streams"));
        };
        let (relay, relayed) = Relay::new(self.client.clone());
        let hearing = async { tokio::try_join!(read(Box::new(stdout)), self.read_complaints(stderr, relay)) };
        let (heard, error) = tokio::select! {
            heard = hearing => heard?,
            never = write_orders(stdin, orders, relayed) => never,
        };
        Ok((heard, error, status.await))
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
    async fn read_complaints(
        &self,
        stderr: impl AsyncRead + Unpin,
        mut relay: Relay,
    ) -> Result<Option<String>, Trouble> {
        let (mut stderr, mut line, mut error) = (BufReader::new(stderr), Vec::new(), None);
        while read_line(&mut stderr, &mut line, MAX_COMPLAINT).await {
            if let Ok(get) = serde_json::from_slice(&line) {
                relay.ask(get).await;
                continue;
            }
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
async fn write_orders<T>(
    mut stdin: impl AsyncWrite + Unpin,
    mut orders: mpsc::Receiver<Order>,
    mut relayed: mpsc::Receiver<Order>,
) -> T {
    loop {
        let order = tokio::select! {
            biased;
            Some(order) = orders.recv() => order,
            Some(order) = relayed.recv() => order,
            else => break,
        };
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

/// `None` if the process did not run to its end.
fn exit_status(status: &Status) -> Option<u8> {
    let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
    match causes.find(|cause| cause.reason.as_deref() == Some("ExitCode")) {
        Some(cause) => cause.message.as_ref()?.parse().ok(),
        None => (status.status.as_deref() == Some("Success")).then_some(0),
    }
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
