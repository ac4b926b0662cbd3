//! The tracers whose cost is compared. Each watches a port that the benchmark's traffic does not use.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    host::{self, Process},
    network::plan::{DASHBOARD, NODE_PORT, Node},
    watch,
};

use super::floor;

/// Shorter than an attempt stays open.
const VISIT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Tracer {
    /// A busy one has an attempt open all the time, and so must look at every packet in every place.
    Kptrace {
        flag: Option<&'static str>,
        is_busy: bool,
    },
    Tcpdump,
    Floor {
        has_hooks: bool,
    },
}

impl Tracer {
    pub const ALL: [Self; 7] = [
        Self::Tcpdump,
        Self::Floor { has_hooks: false },
        Self::Kptrace { flag: Some("--no-hooks"), is_busy: false },
        Self::Floor { has_hooks: true },
        Self::Kptrace { flag: None, is_busy: false },
        Self::Kptrace { flag: None, is_busy: true },
        Self::Kptrace { flag: Some("--trace-rules"), is_busy: false },
    ];

    pub fn name(self) -> String {
        match self {
            Self::Kptrace { flag, is_busy } => {
                let flag = flag.map(|flag| format!(" {flag}")).unwrap_or_default();
                format!("`kptrace watch{flag}`{}", if is_busy { ", busy" } else { "" })
            }
            Self::Tcpdump => "`tcpdump -i any port N`".into(),
            Self::Floor { has_hooks: false } => "Empty programs on the tracepoints".into(),
            Self::Floor { has_hooks: true } => "Empty programs on the tracepoints and hooks".into(),
        }
    }

    /// Runs `work` while this traces on master1.
    pub fn during<T>(self, lab: &Lab, work: impl FnOnce(Option<&Process>) -> Result<T>) -> Result<T> {
        let process = self.start(lab)?;
        let floor =
            if let Self::Floor { has_hooks } = self { floor::attach(lab.master1(), has_hooks)? } else { Vec::new() };
        let (client, is_busy) = (lab.client(), matches!(self, Self::Kptrace { is_busy: true, .. }));
        let result = thread::scope(|scope| {
            let (working, done) = mpsc::channel::<()>();
            let visitor = scope.spawn(move || -> Result<()> {
                while is_busy && done.recv_timeout(VISIT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    Dial { to: Node::Master1.node_port(), source_port: 0, udp: None }
                        .expect(client, &Sees::greeting(DASHBOARD))?;
                }
                Ok(())
            });
            // A first listing of Services, or a first diagnosis, is no cost of the traffic's.
            thread::sleep(2 * VISIT_INTERVAL);
            let result = work(process.as_ref());
            drop(working);
            visitor.join().map_err(|_| anyhow!("the visitor panicked"))?.and(result)
        });
        drop((process, floor));
        // The kernel lets go of a tracepoint's program some time after its owner has ended.
        thread::sleep(Duration::from_millis(100));
        result
    }

    fn start(self, lab: &Lab) -> Result<Option<Process>> {
        let (node, port) = (lab.master1(), &*NODE_PORT.to_string());
        match self {
            Self::Kptrace { flag, .. } => {
                watch::spawn(node, "json", &[&["--port", port], flag.as_slice()].concat()).map(Some)
            }
            Self::Tcpdump => {
                let mut process = node.spawn(host::command("tcpdump")?.args(["-n", "-i", "any", "port", port]))?;
                process.wait_for_stderr("listening on")?;
                Ok(Some(process))
            }
            Self::Floor { .. } => Ok(None),
        }
    }
}
