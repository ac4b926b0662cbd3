//! The tests of several nodes at once: with real kubelets, and with simulated agents.

mod abandoned;
mod by_hand;
mod chart;
mod culprits;
mod kubelets;
mod machine;
mod operator;
mod simulated;
mod soak;
mod why;

use std::process::ExitCode;

use kptrace_lab::{
    cluster::Mode,
    joins,
    runner::{self, trial},
};
use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let trials = vec![
        trial("cluster::with_real_kubelets".into(), kubelets::test),
        trial("cluster::culprits_in_iptables_mode".into(), culprits::in_iptables_mode),
        trial("cluster::culprits_in_nftables_mode".into(), culprits::in_nftables_mode),
        trial("cluster::why_with_nothing_installed".into(), why::test),
        trial("cluster::joins_in_nftables_mode".into(), || joins::are_whole_and_counted_once(Mode::Nftables)),
        trial("cluster::an_abandoned_agent_ends".into(), abandoned::test),
        trial("cluster::recordings_made_by_hand_are_joined".into(), by_hand::test),
        trial("cluster::nodes_that_cannot_take_part_are_named".into(), simulated::named),
        trial("cluster::no_node_can_take_part".into(), simulated::none),
    ];
    runner::run(Arguments::from_args(), trials)
}
