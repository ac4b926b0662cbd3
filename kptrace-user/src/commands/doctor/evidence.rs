//! The kernel, and each source of evidence in it.

use kptrace_ebpf::layout::ABSENT;
use linux::{
    node::symbols,
    probes::{
        self,
        kernel::{BTF_PATH, Kernel, require_privileges},
    },
    rulebook::nft,
    trace::{guards::Hazards, leftovers},
};

use super::{Check, Finding};

const EVALUATED: &str = "iptables rules are worked out from their text instead";

pub fn kernel() -> (Vec<Finding>, Option<Kernel>) {
    let system = rustix::system::uname();
    let name = format!("Linux {} on {}", system.release().to_string_lossy(), system.machine().to_string_lossy());
    let kernel = Kernel::inspect();
    let btf = match &kernel {
        Ok(_) => Check::Btf.ok(format!("{BTF_PATH} has all that the probes read")),
        Err(error) => Check::Btf.failed_with(error),
    };
    (vec![Check::Kernel.ok(name), btf], kernel.ok())
}

pub fn sources(kernel: &Kernel) -> Vec<Finding> {
    let hazards = Hazards::read(kernel);
    let untried = |check: Check| check.unknown("not tried, since kptrace may not trace here");
    let [tracepoints, hooks, rule_trace] = match require_privileges().ok().map(|()| probes::verify(kernel)) {
        Some(Ok(has_hooks)) => [
            Check::Tracepoints.ok("arrivals, departures and drops are seen"),
            hooks(has_hooks, hazards),
            rule_trace(hazards),
        ],
        Some(Err(error)) => [Check::Tracepoints.failed_with(&error), untried(Check::Hooks), untried(Check::RuleTrace)],
        None => [Check::Tracepoints, Check::Hooks, Check::RuleTrace].map(untried),
    };
    vec![tracepoints, drop_reasons(kernel), drop_functions(), conntrack(kernel), hooks, rule_trace]
}

fn drop_reasons(kernel: &Kernel) -> Finding {
    match kernel.drop_reasons.len() {
        0 => Check::DropReasons.limited(
            "this kernel gives no reason for a drop, so causes rest on its function, the routes and the sysctls",
            "Use Linux 5.17 or later",
        ),
        count => Check::DropReasons.ok(format!("this kernel names {count}")),
    }
}

fn drop_functions() -> Finding {
    match symbols::function_at(u64::MAX) {
        Ok(_) => Check::DropFunctions.ok("the function that dropped a packet is named"),
        Err(error) => Check::DropFunctions.limited(
            format!("the function that dropped a packet is not named: {error}"),
            "Run with CAP_SYSLOG, and with kernel.kptr_restrict below 2",
        ),
    }
}

fn conntrack(kernel: &Kernel) -> Finding {
    match kernel.layout.conntrack_status {
        ABSENT => Check::Conntrack.limited(
            "no BTF describes conntrack's entries, so an old entry cannot be told from a new one",
            "Use a kernel with CONFIG_DEBUG_INFO_BTF_MODULES (5.11 or later), once conntrack is loaded",
        ),
        _ => Check::Conntrack.ok("each packet's entry is read"),
    }
}

fn hooks(are_accepted: bool, hazards: Hazards) -> Finding {
    match hazards.against_hooks() {
        _ if !are_accepted => Check::Hooks.limited(
            "this kernel takes no netfilter programs, so a path shows devices and drops but not each hook",
            "Use Linux 6.4 or later, built with CONFIG_NETFILTER_BPF_LINK",
        ),
        Some(why) => Check::Hooks
            .limited(why, "Add --force-hooks if the hooks may stay until the queue is idle, after kptrace has ended"),
        None => Check::Hooks.ok("addresses and mark are seen before and after each netfilter hook"),
    }
}

fn rule_trace(hazards: Hazards) -> Finding {
    match hazards.against_hooks().or(hazards.against_rule_trace()) {
        _ if !nft::is_loaded() => Check::RuleTrace.ok("nftables is not loaded, so there is nothing to trace"),
        Some(why) => {
            Check::RuleTrace.limited(why, format!("Nothing, unless native nftables rules matter: {EVALUATED}"))
        }
        None => {
            Check::RuleTrace.ok("with --trace-rules, the kernel names each nftables and iptables-nft rule that matches")
        }
    }
}

pub fn leftover_tables() -> Vec<Finding> {
    let check = Check::LeftoverTable;
    match leftovers::find() {
        Ok(tables) if tables.is_empty() => vec![check.ok("no saved ruleset has brought a table of kptrace's back")],
        Ok(tables) => tables.iter().map(|table| check.limited(table.problem(), table.remedy())).collect(),
        Err(error) => vec![check.unknown(format!("the nftables tables cannot be listed: {}", error.kind()))],
    }
}
