//! Takes a packet through the base chains of one hook, in the kernel's order.

use model::net::Hook;

use super::{
    Assumption, Branch, End, Outcome, Packet, Stage, Tracking, Translation, Truth,
    walk::{Budget, Walk},
};
use crate::{BaseChain, Ruleset, Site, Table};

const CONNTRACK_PRIORITY: i32 = -200;

/// What the kernel calls on a hook.
#[derive(Clone)]
pub enum Call<'d> {
    Chain(&'d Table, &'d BaseChain),
    /// The nat chains have their priorities only among themselves. All run at NAT's own.
    Nat(i32, Vec<Call<'d>>),
}

impl<'d> Call<'d> {
    fn priority(&self) -> i32 {
        match self {
            Self::Chain(_, base) => base.priority,
            Self::Nat(priority, _) => *priority,
        }
    }

    fn first_chain(&self) -> Option<(&'d Table, &'d BaseChain)> {
        match self {
            Self::Chain(table, base) => Some((table, base)),
            Self::Nat(_, chains) => chains.first()?.first_chain(),
        }
    }
}

/// The base chains of some tables on one site, by priority.
pub fn calls<'d>(tables: impl Iterator<Item = &'d Table>, is_wanted: impl Fn(&BaseChain) -> bool) -> Vec<Call<'d>> {
    let chains = tables.flat_map(|table| table.base_chains.iter().map(move |base| (table, base)));
    let mut calls: Vec<_> =
        chains.filter(|(_, base)| is_wanted(base)).map(|(table, base)| Call::Chain(table, base)).collect();
    calls.sort_by_key(Call::priority);
    calls
}

/// Every way that `branch` may go on through `hook`.
pub fn through<'d>(rules: &'d Ruleset, hook: Hook, mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let family = branch.packet.family;
    let on_hook = |is_nat| {
        let tables = rules.tables_for(family).filter(|table| !table.is_link_layer());
        calls(tables, |base| base.site == Site::Hook(hook) && base.is_nat == is_nat)
    };
    let (mut late, is_first_hook) = (on_hook(false), matches!(hook, Hook::Prerouting | Hook::Output));
    late.extend((hook != Hook::Forward).then(|| Call::Nat(if is_first_hook { -100 } else { 100 }, on_hook(true))));
    late.sort_by_key(Call::priority);
    let early: Vec<_> = late.extract_if(.., |call| is_first_hook && call.priority() <= CONNTRACK_PRIORITY).collect();
    branch.hook = hook;
    // Devices differ from hook to hook.
    branch.memory.answers.clear();
    continue_passed(before_conntrack(rules, &early, branch, budget), |branch| in_order(rules, &late, branch, budget))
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

/// Conntrack is yet to see the packet, but it may bring an entry along from another device.
pub fn before_conntrack<'d>(
    rules: &'d Ruleset,
    calls: &[Call<'d>],
    mut branch: Branch<'d>,
    budget: &mut Budget,
) -> Vec<Branch<'d>> {
    let tracking = std::mem::replace(&mut branch.packet.tracking, Tracking::Unknown);
    branch.memory.may_be_untracked = !branch.memory.stays_tracked;
    let mut branches = in_order(rules, calls, branch, budget);
    for branch in &mut branches {
        branch.memory.may_be_untracked = false;
        if branch.packet.tracking == Tracking::Unknown {
            branch.packet.tracking = tracking;
        }
    }
    branches
}

pub fn in_order<'d>(
    rules: &'d Ruleset,
    calls: &[Call<'d>],
    branch: Branch<'d>,
    budget: &mut Budget,
) -> Vec<Branch<'d>> {
    calls.chunk_by(|one, next| one.priority() == next.priority()).fold(vec![branch], |branches, equals| {
        continue_passed(branches, |branch| in_any_order(rules, equals, branch, budget))
    })
}

/// Of chains with one priority the kernel calls the latest first, and it does not tell which that is. So each is
/// tried first, and the orders are told apart only if they end differently.
fn in_any_order<'d>(
    rules: &'d Ruleset,
    equals: &[Call<'d>],
    branch: Branch<'d>,
    budget: &mut Budget,
) -> Vec<Branch<'d>> {
    const MAX_ORDERS: usize = 8;
    let mut starting_at = |first: usize, branch| {
        let order = equals[first..].iter().chain(&equals[..first]);
        order.fold(vec![branch], |branches, it| continue_passed(branches, |branch| call(rules, it, branch, budget)))
    };
    let has_effect = |(table, base): &(&Table, &BaseChain)| {
        base.drops_by_policy || table.chain(&base.name).is_none_or(|chain| !chain.rules.is_empty())
    };
    let firsts =
        equals.iter().enumerate().filter_map(|(index, call)| Some((index, call.first_chain().filter(has_effect)?)));
    let firsts: Vec<_> = if equals.len() > 1 { firsts.take(MAX_ORDERS).collect() } else { Vec::new() };
    if firsts.len() < 2 {
        return starting_at(0, branch);
    }
    let is_within =
        |some: &[Branch<'d>], all: &[Branch<'d>]| some.iter().all(|one| all.iter().any(|it| it.ends_as(one)));
    let mut orders: Vec<(_, Vec<Branch>)> = Vec::new();
    for (index, first) in firsts {
        let branches = starting_at(index, branch.clone());
        if !orders.iter().any(|(_, known)| is_within(known, &branches) && is_within(&branches, known)) {
            orders.push((first, branches));
        }
    }
    let does_order_matter = orders.len() > 1;
    let labelled = orders.into_iter().flat_map(|((table, base), branches)| {
        branches.into_iter().map(move |mut branch| {
            let chain = table.id(branch.packet.family, &base.name).chain(&base.name);
            branch
                .assumptions
                .extend(does_order_matter.then_some(Assumption::RunsFirst { chain, is_nat: base.is_nat }));
            // Those of the other chains may have had no turn.
            if let Some(stop) = branch.decider().filter(|_| !does_order_matter && branch.outcome != Outcome::Passed) {
                let (stop, chains) = (stop.rule.base, equals.iter().filter_map(Call::first_chain));
                let others: Vec<_> =
                    chains.map(|(_, base)| base).filter(|base| !base.is_nat && !std::ptr::eq(*base, stop)).collect();
                branch.steps.retain(|step| !others.iter().any(|base| std::ptr::eq(*base, step.rule.base)));
            }
            branch
        })
    });
    labelled.collect()
}

fn call<'d>(rules: &'d Ruleset, call: &Call<'d>, branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let (table, base) = match call {
        Call::Chain(table, base) => (*table, *base),
        Call::Nat(_, chains) => return nat(rules, chains, branch, budget),
    };
    // The first translation is the only one.
    if base.is_nat && branch.steps.last().is_some_and(|last| last.hook == branch.hook && last.effect.translates()) {
        return vec![branch];
    }
    let probability = branch.probability;
    let branches = Walk::new(rules, table, base, budget).run(branch);
    // Which rule accepts a packet is of interest only in the main tables.
    let is_main = base.is_nat || table.name == "filter";
    let (passed, others) = branches.into_iter().partition(|it| !is_main && it.outcome == Outcome::Passed);
    Branch::join(passed, probability).into_iter().chain::<Vec<_>>(others).collect()
}

fn nat<'d>(rules: &'d Ruleset, chains: &[Call<'d>], mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let is_dnat = matches!(branch.hook, Hook::Prerouting | Hook::Output);
    let has_nat = |family| rules.tables_for(family).flat_map(|table| &table.base_chains).any(|base| base.is_nat);
    let mut branches = match branch.packet.tracking {
        Tracking::Untracked | Tracking::Invalid => return vec![branch],
        Tracking::Tracked(connection) => {
            if (if is_dnat { connection.dnat } else { connection.snat }) == Translation::Pending {
                in_order(rules, chains, branch, budget)
            } else {
                repeat_translation(&mut branch.packet, is_dnat);
                vec![branch]
            }
        }
        Tracking::Unknown if !has_nat(branch.packet.family) => return vec![branch],
        Tracking::Unknown => {
            let Some(mut skipping) = budget.split(&mut branch) else { return vec![branch] };
            skipping.assumptions.push(Assumption::NatRuns(false));
            repeat_translation(&mut skipping.packet, is_dnat);
            branch.assumptions.push(Assumption::NatRuns(true));
            in_order(rules, chains, branch, budget).into_iter().chain([skipping]).collect()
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
        // It is judged as it was seen.
        (Tracking::Tracked(connection), _) if connection.stage == Stage::Related => return,
        (Tracking::Tracked(connection), true) => (connection.dnat, End::UNKNOWN),
        (Tracking::Tracked(connection), false) => (connection.snat, End::UNKNOWN),
        _ => (Translation::Unknown, End::UNKNOWN),
    };
    if translation.is_changed() != Truth::No {
        *(if is_dnat { &mut packet.destination } else { &mut packet.source }) = to;
    }
}
