//! Takes a packet through the tables of one hook, in the kernel's order.

use model::net::Hook;

use super::{
    Assumption, Branch, End, Obstacle, Outcome, Packet, Stage, Tracking, Translation, Truth,
    walk::{Budget, Walk},
};
use crate::save::{Dump, Extent};

/// Every way that `branch` may go on through `hook`. Tables of one name run in the order of `dumps`.
pub fn through<'d>(dumps: &[&'d Dump], hook: Hook, mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let names: &[&'static str] = match hook {
        Hook::Prerouting => &["raw", "mangle", "nat"],
        Hook::Input => &["mangle", "filter", "security", "nat"],
        Hook::Forward => &["mangle", "filter", "security"],
        Hook::Output => &["raw", "mangle", "nat", "filter", "security"],
        Hook::Postrouting => &["mangle", "nat"],
    };
    branch.hook = hook;
    // Devices differ from hook to hook.
    branch.memory.answers.clear();
    names.iter().fold(vec![branch], |branches, name| {
        continue_passed(branches, |branch| match *name {
            "raw" => raw(dumps, branch, budget),
            "nat" => nat(dumps, branch, budget),
            _ => tables(dumps, name, branch, budget),
        })
    })
}

/// Replaces each branch that has passed so far by its continuations.
pub fn continue_passed<'d>(
    branches: Vec<Branch<'d>>,
    mut next: impl FnMut(Branch<'d>) -> Vec<Branch<'d>>,
) -> Vec<Branch<'d>> {
    branches
        .into_iter()
        .flat_map(|branch| if branch.outcome == Outcome::Passed { next(branch) } else { vec![branch] })
        .collect()
}

/// A packet must pass each backend's table, but the first translation is the only one.
fn tables<'d>(dumps: &[&'d Dump], name: &'static str, branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    dumps.iter().fold(vec![branch], |branches, dump| {
        continue_passed(branches, |branch| match branch.steps.last() {
            Some(last) if last.hook == branch.hook && name == "nat" && last.effect.translates() => vec![branch],
            _ => table(dump, name, branch, budget),
        })
    })
}

fn table<'d>(dump: &'d Dump, name: &'static str, branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let missing = Outcome::Unknown(Obstacle::MissingRules { table: name });
    let is_main = ["filter", "nat"].contains(&name);
    let Some(table) = dump.table(name, branch.packet.family) else {
        // A whole dump leaves out the tables that are not loaded. Of a partial one, that is believed only
        // for the tables that many nodes lack.
        let is_lost =
            is_main && dump.tables.iter().any(|table| matches!(table.extent, Extent::CutOff | Extent::Excerpt));
        return vec![if is_lost { Branch { outcome: missing, ..branch } } else { branch }];
    };
    match (table.extent, table.chain(branch.hook.name())) {
        (Extent::Whole | Extent::CutOff, Some(chain)) => {
            let probability = branch.probability;
            let branches = Walk::new(dump, table, name, budget).base_chain(chain, branch);
            // Which rule accepts a packet is of interest only in the main tables.
            let (passed, others) = branches.into_iter().partition(|it| !is_main && it.outcome == Outcome::Passed);
            Branch::join(passed, probability).into_iter().chain::<Vec<_>>(others).collect()
        }
        (Extent::Whole, None) => vec![branch],
        _ => vec![Branch { outcome: missing, ..branch }],
    }
}

/// The raw table comes before conntrack, but a packet may bring an entry along from another device.
fn raw<'d>(dumps: &[&'d Dump], mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let tracking = std::mem::replace(&mut branch.packet.tracking, Tracking::Unknown);
    let mut branches = tables(dumps, "raw", branch, budget);
    for branch in branches.iter_mut().filter(|branch| branch.packet.tracking == Tracking::Unknown) {
        branch.packet.tracking = tracking;
    }
    branches
}

fn nat<'d>(dumps: &[&'d Dump], mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let is_dnat = matches!(branch.hook, Hook::Prerouting | Hook::Output);
    let mut branches = match branch.packet.tracking {
        Tracking::Untracked | Tracking::Invalid => return vec![branch],
        Tracking::Tracked(connection) => {
            if (if is_dnat { connection.dnat } else { connection.snat }) == Translation::Pending {
                tables(dumps, "nat", branch, budget)
            } else {
                repeat_translation(&mut branch.packet, is_dnat);
                vec![branch]
            }
        }
        Tracking::Unknown if dumps.iter().all(|dump| dump.table("nat", branch.packet.family).is_none()) => {
            return vec![branch];
        }
        Tracking::Unknown => {
            let Some(mut skipping) = budget.split(&mut branch) else { return vec![branch] };
            skipping.assumptions.push(Assumption::NatRuns(false));
            repeat_translation(&mut skipping.packet, is_dnat);
            branch.assumptions.push(Assumption::NatRuns(true));
            tables(dumps, "nat", branch, budget).into_iter().chain([skipping]).collect()
        }
    };
    for branch in &mut branches {
        // The addresses may have changed.
        branch.memory.answers.clear();
        if let Tracking::Tracked(connection) = &mut branch.packet.tracking {
            let translation = if is_dnat { &mut connection.dnat } else { &mut connection.snat };
            if *translation == Translation::Pending {
                *translation = Translation::Unchanged;
            }
        }
    }
    branches
}

/// Later packets get what the first one got, and replies have it undone.
fn repeat_translation(packet: &mut Packet, is_dnat: bool) {
    let (translation, to) = match (packet.tracking, is_dnat) {
        (Tracking::Tracked(connection), true) if connection.stage == Stage::Reply => {
            (connection.snat, connection.client)
        }
        (Tracking::Tracked(connection), false) if connection.stage == Stage::Reply => {
            (connection.dnat, connection.server)
        }
        (Tracking::Tracked(connection), true) => (connection.dnat, End::UNKNOWN),
        (Tracking::Tracked(connection), false) => (connection.snat, End::UNKNOWN),
        _ => (Translation::Unknown, End::UNKNOWN),
    };
    if translation.is_changed() != Truth::No {
        *(if is_dnat { &mut packet.destination } else { &mut packet.source }) = to;
    }
}
