//! Sends the program into a pod through the API server's exec, and tries it there.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::AttachParams};
use model::report::NodeProblem;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::binary::WAY_OUT;
use crate::{
    Trouble,
    process::{self, Exit, Process},
};

pub const DIRECTORY: &str = "/kptrace";
const PIECE: usize = 64 << 10;
/// For each piece, so that a slow line is no fault.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_COMPLAINT: u64 = 200;
const CANNOT_RUN: u8 = 99;

pub async fn send(pods: &Api<Pod>, pod: &str, gzipped: &[u8]) -> Result<(), Trouble> {
    // Before Kubernetes 1.30, stdin cannot be closed alone, so the length says where it ends.
    let script = format!(
        "set -e; cd {DIRECTORY}; head -c {} | gzip -d > new; chmod 755 new; ./new --version > /dev/null || exit {CANNOT_RUN}; mv new kptrace",
        gzipped.len()
    );
    let streams = AttachParams::default().stdin(true).max_stdin_buf_size(PIECE);
    let Process { mut stdin, stderr, exit, stdout: _stdout } =
        process::exec(pods, pod, ["sh", "-c", &script].map(Into::into).into(), &streams).await?;
    let stalled = |_| Trouble::new(NodeProblem::Slow, "sending it the program has stalled");
    for piece in gzipped.chunks(PIECE) {
        // If the script has ended, its status says why.
        if timeout(PATIENCE, stdin.write_all(piece)).await.map_err(stalled)?.is_err() {
            break;
        }
    }
    let mut complaint = Vec::new();
    let ending = async {
        let _ = stderr.take(MAX_COMPLAINT).read_to_end(&mut complaint).await;
        exit.await
    };
    let exit: Exit = timeout(PATIENCE, ending).await.map_err(stalled)?;
    let complaint = String::from_utf8_lossy(&complaint);
    let complaint = complaint.lines().next().unwrap_or_default();
    let words = match exit.status() {
        Some(0) => return Ok(()),
        Some(CANNOT_RUN) => format!("this kptrace does not run in its pod ({complaint}). {WAY_OUT}"),
        Some(_) => {
            format!("its pod cannot store the program ({complaint}). The image needs sh, head, gzip, chmod and mv")
        }
        None => return Err(exit.trouble(false)),
    };
    Err(Trouble::new(NodeProblem::NoAgent, words))
}
