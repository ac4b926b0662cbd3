//! One agent, from its start to its end.

use kube::{Api, api::AttachParams};
use kubernetes::Client;
use model::{net::Protocol, report::NodeProblem};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::mpsc,
};
use wire::{
    line::append_json,
    protocol::{CONNECTIONS_EDITION, MAX_MESSAGE, Message, Order, PROTOCOL, Request, UDP_EDITION},
};

use super::{
    AgentHost, Trouble,
    command::Printed,
    process::{self, Exit, Output, Process},
    relay::Relay,
};

const CONTAINER: &str = "agent";
const BUFFER: usize = 32 << 10;
const MAX_COMPLAINT: u64 = 4096;
const MAX_OUTPUT: u64 = 16 << 20;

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
    pub host: AgentHost,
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
            Ok((has_greeted, None, exit)) => exit.trouble(has_greeted),
        }
    }

    /// Has the agent run a command in place of tracing.
    pub async fn print(self, command: &[String]) -> Result<Printed, Trouble> {
        let read = async |stdout: Output| {
            let mut output = Vec::new();
            match stdout.take(MAX_OUTPUT).read_to_end(&mut output).await {
                Ok(length) if (length as u64) < MAX_OUTPUT => Ok(String::from_utf8_lossy(&output).into_owned()),
                Ok(_) => Err(Trouble::new(NodeProblem::Failed, format!("it printed over {} MiB", MAX_OUTPUT >> 20))),
                Err(error) => Err(Trouble::new(NodeProblem::Down, error.to_string())),
            }
        };
        let (output, error, exit) = self.exec(command, mpsc::channel(1).1, read).await?;
        match (exit.status(), error) {
            (_, Some(error))
                if error.starts_with("unexpected argument") || error.starts_with("unrecognized subcommand") =>
            {
                Err(Trouble::new(NodeProblem::Version, format!("its kptrace is too old for this command ({error})")))
            }
            (Some(status), error) => Ok(Printed { output, status, error, messages: Vec::new() }),
            (None, _) => Err(exit.trouble(false)),
        }
    }

    /// Gives what `read` makes of the agent's output, the error with which it ended, and how it ended.
    async fn exec<T, Reading: Future<Output = Result<T, Trouble>>>(
        &self,
        command: &[String],
        orders: mpsc::Receiver<Order>,
        read: impl FnOnce(Output) -> Reading,
    ) -> Result<(T, Option<String>, Exit), Trouble> {
        let always_relays = !matches!(self.host, AgentHost::DaemonSet(_));
        let request = serde_json::to_string(&Request { always_relays, ..self.request.clone() }).unwrap_or_default();
        let mut words = vec!["kptrace".into(), "agent".into(), request];
        words.extend(command.first().map(|_| "--".into()).into_iter().chain(command.iter().cloned()));
        let Process { stdin, stdout, stderr, exit } = match &self.host {
            AgentHost::DaemonSet(pod) | AgentHost::OnDemand(pod) => {
                let streams = AttachParams::default().container(CONTAINER).stdin(true);
                let streams = streams.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
                process::exec(&Api::namespaced(self.client.clone(), &pod.namespace), &pod.name, words, &streams).await?
            }
            AgentHost::ThisMachine => process::spawn(&words)?,
        };
        let (relay, relayed) = Relay::new(self.client.clone());
        let hearing = async { tokio::try_join!(read(stdout), self.read_complaints(stderr, relay)) };
        let (heard, error) = tokio::select! {
            heard = hearing => heard?,
            never = write_orders(stdin, orders, relayed) => never,
        };
        Ok((heard, error, exit.await))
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
                Some(Message::Hello { protocol, version, .. }) if *protocol != PROTOCOL => {
                    let own = env!("CARGO_PKG_VERSION");
                    let reason = format!("it runs kptrace {version:.40}, which cannot work with this one, {own}");
                    return Err(Trouble::new(NodeProblem::Version, reason));
                }
                Some(Message::Hello { edition, .. }) if *edition < self.request.edition() => {
                    return Err(Trouble::new(
                        NodeProblem::Version,
                        "its kptrace is too old for this; update the DaemonSet",
                    ));
                }
                Some(Message::Hello { edition, .. }) if !has_greeted => {
                    has_greeted = true;
                    if *edition < UDP_EDITION && self.request.protocols.contains(&Protocol::Udp) {
                        log::warn!("{}: its kptrace follows only TCP; update the DaemonSet for UDP", self.request.node);
                    } else if *edition < CONNECTIONS_EDITION && self.request.has_connections {
                        log::warn!(
                            "{}: its kptrace follows no established connection; update the DaemonSet",
                            self.request.node
                        );
                    }
                }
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
