//! A process with its three streams: in a pod through the API server's exec, or on this machine.

use std::{env, process::Stdio, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Api, api::AttachParams};
use kubernetes::api::describe;
use model::report::NodeProblem;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    process::Command,
    time::timeout,
};

use super::Trouble;

/// Longer than the API server takes to give up on a kubelet.
const EXEC_PATIENCE: Duration = Duration::from_secs(45);

pub type Output = Box<dyn AsyncRead + Send + Unpin>;

pub struct Process {
    pub stdin: Box<dyn AsyncWrite + Send + Unpin>,
    pub stdout: Output,
    pub stderr: Output,
    /// Dropping it closes an exec's connection.
    pub exit: BoxFuture<'static, Exit>,
}

pub enum Exit {
    InPod(Option<Box<Status>>),
    Here(Option<i32>),
}

pub async fn exec(pods: &Api<Pod>, pod: &str, words: Vec<String>, streams: &AttachParams) -> Result<Process, Trouble> {
    let mut process = match timeout(EXEC_PATIENCE, pods.exec(pod, words, streams)).await {
        Ok(process) => process.map_err(|error| refusal(&error))?,
        Err(_) => return Err(Trouble::new(NodeProblem::Down, "its kubelet does not answer")),
    };
    let (Some(stdin), Some(stdout), Some(stderr), Some(status)) =
        (process.stdin(), process.stdout(), process.stderr(), process.take_status())
    else {
        return Err(Trouble::new(NodeProblem::Failed, "the exec has no streams"));
    };
    let exit = async move {
        let _until_the_end = process;
        Exit::InPod(status.await.map(Box::new))
    };
    Ok(Process { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), exit: exit.boxed() })
}

/// Starts this program again. The first of the `words` is its name.
pub fn spawn(words: &[String]) -> Result<Process, Trouble> {
    let start = || {
        let mut command = Command::new(env::current_exe()?);
        command
            .arg0(&words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
    };
    let mut child =
        start().map_err(|error| Trouble::new(NodeProblem::Failed, format!("cannot start kptrace: {error}")))?;
    let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(Trouble::new(NodeProblem::Failed, "the process has no streams"));
    };
    let exit = async move { Exit::Here(child.wait().await.ok().and_then(|status| status.code())) };
    Ok(Process { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), exit: exit.boxed() })
}

impl Exit {
    /// `None` if the process did not run to its end.
    pub fn status(&self) -> Option<u8> {
        match self {
            Self::InPod(status) => exit_status(status.as_ref()?),
            Self::Here(code) => (*code)?.try_into().ok(),
        }
    }

    pub fn trouble(self, has_greeted: bool) -> Trouble {
        match self {
            Self::InPod(status) => ending(status.map(|status| *status), has_greeted),
            Self::Here(_) => Trouble::new(NodeProblem::Failed, "its agent has ended"),
        }
    }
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
