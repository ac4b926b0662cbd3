//! A laptop that is closed says nothing more, and its connection may stay open for hours.

use anyhow::{Result, ensure};
use kptrace_lab::{
    host::{self, Host},
    wait, watch,
};

pub fn test() -> Result<()> {
    let host = Host::new("alone")?;
    // The agent holds the other end of its own stdin, which therefore never ends.
    let script = r#"mkfifo ~/orders; exec "$0" agent '{"protocol":1,"node":"alone"}' <> ~/orders"#;
    let mut agent = host.spawn(host::command("sh")?.args(["-ec", script]).arg(watch::binary()?))?;
    wait::within(wait::PATIENCE * 3, "the agent to end", || Ok(agent.ensure_running().is_err().then_some(())))?;
    let (status, said) = (agent.wait()?, agent.stdout_text());
    let has_traced = ["start", "end"].iter().all(|event| said.contains(&format!(r#""event":"{event}""#)));
    ensure!(status.success() && has_traced, "it did not trace and then end by itself: {status}\n{}", agent.log());
    Ok(())
}
