//! What this process may do, and where it runs.

use std::fs;

use linux::{node::container, probes::kernel::require_privileges};
use model::{facts::node::Link, text};
use rustix::thread::CapabilitySet;

use super::{Check, Finding};

/// Those that `watch` can do without, and what each adds.
const USEFUL: [(CapabilitySet, &str, &str); 5] = [
    (CapabilitySet::NET_RAW, "CAP_NET_RAW", "iptables-legacy's rules"),
    (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN", "a pod's sockets and the names of tc programs"),
    (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE", "a pod's namespace and a socket's process"),
    (CapabilitySet::DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH", "the sockets of other users' processes"),
    (CapabilitySet::SYSLOG, "CAP_SYSLOG", "the kernel function that dropped a packet"),
];

pub fn capabilities() -> Finding {
    if let Err(error) = require_privileges() {
        return Check::Capabilities.failed_with(&error);
    }
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let lacking: Vec<_> = USEFUL.iter().filter(|(capability, ..)| !held.contains(*capability)).collect();
    if lacking.is_empty() {
        return Check::Capabilities.ok("all that kptrace uses");
    }
    let unseen: Vec<_> = lacking.iter().map(|(_, name, gift)| format!("{gift} ({name})")).collect();
    Check::Capabilities.limited(
        format!("enough to trace, but not to see {}", unseen.join("; ")),
        format!("Grant {}", text::list(lacking.iter().map(|(_, name, _)| name))),
    )
}

pub fn lockdown() -> Finding {
    lockdown_in(fs::read_to_string("/sys/kernel/security/lockdown").ok().as_deref())
}

/// `modes` is as in "none [integrity] confidentiality".
fn lockdown_in(modes: Option<&str>) -> Finding {
    match modes.and_then(|modes| modes.split(['[', ']']).nth(1)) {
        Some("confidentiality") => Check::Lockdown.failed(
            "confidentiality mode forbids BPF programs to read the kernel's memory",
            "Boot with lockdown=integrity. Until then, explain and ports need no BPF",
        ),
        Some("none") => Check::Lockdown.ok("off"),
        Some(mode) => Check::Lockdown.ok(format!("{mode} mode, which allows tracing")),
        None => Check::Lockdown.ok("none is reported"),
    }
}

pub fn namespace(links: &[Link]) -> Finding {
    match container::evidence(links) {
        Some(evidence) => Check::Namespace.failed(evidence, container::REMEDY),
        None => {
            let up = links.iter().filter(|link| link.is_up).map(|link| &link.name);
            Check::Namespace.ok(format!("taken for the node's, with {}", text::list(up)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::State, *};

    #[test]
    fn only_confidentiality_mode_rules_out_tracing() {
        assert_eq!(lockdown_in(Some("none integrity [confidentiality]\n")).state, State::Failed);
        assert_eq!(lockdown_in(Some("none [integrity] confidentiality\n")).state, State::Ok);
        assert_eq!(lockdown_in(Some("[none] integrity confidentiality\n")).summary, "off");
    }
}
