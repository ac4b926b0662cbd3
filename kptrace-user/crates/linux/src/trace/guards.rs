//! The ways in which watching could hurt a node, and what is given up to avoid each.

use std::{fs, path::Path};

use model::net::Family;

use crate::{node::nfqueue, probes::kernel::Kernel, rulebook::legacy};

/// The state of the node that the guards depend on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    pub has_queue_listener: bool,
    pub panics_on_warning: bool,
    pub mishandles_stolen_packets: bool,
    pub logs_legacy_traces: bool,
}

impl Hazards {
    pub fn read(kernel: &Kernel) -> Self {
        let has_queue_listener = !nfqueue::read().is_empty();
        Self { has_queue_listener, ..Self::read_from(Path::new("/proc"), !kernel.is_rule_trace_safe) }
    }

    fn read_from(proc: &Path, mishandles_stolen_packets: bool) -> Self {
        // A file is missing when its module is not loaded, and then so is its hazard.
        let read = |path: &str| fs::read_to_string(proc.join(path)).unwrap_or_default();
        let loggers = read("net/netfilter/nf_log");
        let has_logger = |family: Family| {
            loggers.lines().any(|line| {
                let mut words = line.split_whitespace();
                words.next() == Some(&family.number().to_string()) && words.next() != Some("NONE")
            })
        };
        Self {
            has_queue_listener: false,
            panics_on_warning: !matches!(read("sys/kernel/panic_on_warn").trim(), "" | "0"),
            mishandles_stolen_packets,
            logs_legacy_traces: Family::BOTH
                .into_iter()
                .any(|family| has_logger(family) && !read(legacy::table_list(family)).trim().is_empty()),
        }
    }

    /// Why no netfilter hook should be registered, by a program or by a table.
    pub fn against_hooks(self) -> Option<&'static str> {
        self.has_queue_listener.then_some(
            "a program reads an NFQUEUE here, and removing a netfilter hook drops the packets that wait in one, \
             so kptrace stays out of the hooks (--force-hooks overrides)",
        )
    }

    /// Why no packet should get the trace bit.
    pub fn against_rule_trace(self) -> Option<&'static str> {
        if self.panics_on_warning {
            Some(
                "kernel.panic_on_warn is set, and nft tracing trips a warning in some kernels, so \
                 rules are not traced (--force-rule-trace overrides)",
            )
        } else if self.mishandles_stolen_packets {
            Some("nft tracing is unsafe before Linux 5.19, so rules are not traced (--force-rule-trace overrides)")
        } else if self.logs_legacy_traces {
            Some(
                "iptables-legacy tables would write a kernel log line for each rule that a traced \
                 packet matches, so rules are not traced (--force-rule-trace overrides)",
            )
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hazards(files: &[(&str, &str)]) -> Hazards {
        let proc = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = proc.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Hazards::read_from(proc.path(), false)
    }

    #[test]
    fn a_plain_node_gives_up_nothing() {
        let hazards = hazards(&[("sys/kernel/panic_on_warn", "0\n")]);
        assert_eq!((hazards.against_hooks(), hazards.against_rule_trace()), (None, None));
    }

    #[test]
    fn a_kernel_that_could_crash_is_not_traced() {
        assert!(
            hazards(&[("sys/kernel/panic_on_warn", "1\n")]).against_rule_trace().unwrap().contains("panic_on_warn")
        );
        assert!(Hazards::read_from(Path::new("/nonexistent"), true).against_rule_trace().unwrap().contains("5.19"));
    }

    #[test]
    fn legacy_tables_matter_only_with_a_logger_for_their_family() {
        let with = |loggers| hazards(&[("net/ip_tables_names", "filter\n"), ("net/netfilter/nf_log", loggers)]);
        assert!(with(" 2 nf_log_ipv4 (nf_log_ipv4)\n10 NONE ()\n").against_rule_trace().unwrap().contains("legacy"));
        assert_eq!(with(" 2 NONE (nfnetlink_log)\n10 nf_log_ipv6 (nf_log_ipv6)\n").against_rule_trace(), None);
    }
}
