//! Takes a packet through the chains that see it outside IP's hooks: a device's ingress and egress, and a bridge's.

use model::{facts::rules::TableFamily, net::Hook};

use super::{
    Assumption, Branch, Device, Outcome, Packet, Progress, Tracking, Truth,
    hook::{Call, before_conntrack, calls, continue_passed, in_order},
    walk::Budget,
};
use crate::{Ruleset, Site, rule::Pattern};

#[derive(Clone, Copy)]
enum Place {
    /// Of the device that IP sees, or of the port if that device is a bridge.
    Ingress {
        is_port: bool,
    },
    Egress {
        is_port: bool,
    },
    Bridge(Hook),
}

/// The parts of a packet's way that lie outside IP's hooks.
#[derive(Clone, Copy)]
pub enum Stretch {
    /// Up to PREROUTING.
    Arrival,
    /// From a bridge to the node's IP. With br_netfilter, that follows PREROUTING.
    FromBridge,
    /// From one port of a bridge to another.
    AcrossBridge,
    /// From POSTROUTING on, by a device that may be a bridge.
    Departure(Truth),
}

pub fn along<'d>(rules: &'d Ruleset, stretch: Stretch, branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    use {Hook::*, Place::*};
    let came_by_bridge = branch.packet.bridge_input.is_present();
    let (always, is_bridged, if_bridged): (&[Place], _, &[Place]) = match stretch {
        Stretch::Arrival => {
            (&[Ingress { is_port: false }], came_by_bridge, &[Ingress { is_port: true }, Bridge(Prerouting)])
        }
        Stretch::FromBridge => (&[], came_by_bridge, &[Bridge(Input)]),
        Stretch::AcrossBridge => (&[], Truth::Yes, &[Bridge(Forward), Bridge(Postrouting), Egress { is_port: true }]),
        Stretch::Departure(is_bridge) => {
            (&[Egress { is_port: false }], is_bridge, &[Bridge(Output), Bridge(Postrouting), Egress { is_port: true }])
        }
    };
    let run = |places: &[Place], branch, budget: &mut Budget| {
        places.iter().fold(vec![branch], |all, place| continue_passed(all, |branch| at(rules, *place, branch, budget)))
    };
    let mut branches = continue_passed(run(always, branch, budget), |branch| {
        perhaps(is_bridged, Assumption::Bridged, branch, |branch| run(if_bridged, branch, budget))
    });
    let progress = if matches!(stretch, Stretch::Arrival) { Progress::BeforeHook } else { Progress::AfterHook };
    branches
        .iter_mut()
        .filter(|branch| branch.outcome != Outcome::Passed)
        .for_each(|branch| branch.progress = progress);
    branches
}

/// `run` is for a packet of which something is true. That is assumed, if it is undecided and matters.
fn perhaps<'d>(
    truth: Truth,
    assumption: impl Fn(bool) -> Assumption<'d>,
    mut branch: Branch<'d>,
    run: impl FnOnce(Branch<'d>) -> Vec<Branch<'d>>,
) -> Vec<Branch<'d>> {
    let mut branches = match truth {
        Truth::No => return vec![branch],
        Truth::Yes => return run(branch),
        Truth::Undecided => run(branch.clone()),
    };
    if branches.iter().all(|other| other.outcome == Outcome::Passed && other.packet == branch.packet) {
        return vec![branch];
    }
    branches.iter_mut().for_each(|branch| branch.assumptions.push(assumption(true)));
    branch.assumptions.push(assumption(false));
    branches.into_iter().chain([branch]).collect()
}

fn at<'d>(rules: &'d Ruleset, place: Place, mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let (site, is_port) = match place {
        Place::Ingress { is_port } => (Site::Ingress, is_port),
        Place::Egress { is_port } => (Site::Egress, is_port),
        Place::Bridge(hook) => (Site::Hook(hook), true),
    };
    let is_of_bridge = matches!(place, Place::Bridge(_));
    let tables =
        rules.tables_for(branch.packet.family).filter(|it| (it.family == Some(TableFamily::Bridge)) == is_of_bridge);
    let chains = calls(tables, |base| base.site == site);
    if chains.is_empty() {
        return vec![branch];
    }
    let outer = branch.packet.clone();
    branch.packet = view(&outer, place, is_port);
    branch.memory.answers.clear();
    let mut branches = match place {
        Place::Bridge(Hook::Prerouting) => before_conntrack(rules, &chains, branch, budget),
        Place::Bridge(_) => in_order(rules, &chains, branch, budget),
        _ => {
            chains.iter().fold(vec![branch], |all, call| continue_passed(all, |it| on_device(rules, call, it, budget)))
        }
    };
    for Branch { packet, memory, .. } in &mut branches {
        let tracking = if packet.tracking == Tracking::Untracked { packet.tracking } else { outer.tracking };
        *packet = Packet { mark: packet.mark, tracking, ..outer.clone() };
        memory.answers.clear();
    }
    branches
}

/// The packet as the rules of a place see it.
fn view(packet: &Packet, place: Place, is_port: bool) -> Packet {
    let mut packet = packet.clone();
    if matches!(place, Place::Bridge(Hook::Output | Hook::Postrouting) | Place::Egress { .. }) {
        packet.bridge_output = Device::UNKNOWN;
    }
    if is_port {
        std::mem::swap(&mut packet.input, &mut packet.bridge_input);
        std::mem::swap(&mut packet.output, &mut packet.bridge_output);
    }
    match place {
        Place::Ingress { .. } | Place::Bridge(Hook::Prerouting | Hook::Input) => {
            (packet.output, packet.bridge_output) = (Device::Absent, Device::Absent);
        }
        Place::Bridge(Hook::Forward) => {}
        Place::Egress { .. } | Place::Bridge(_) => {
            (packet.input, packet.bridge_input) = (Device::UNKNOWN, Device::UNKNOWN)
        }
    }
    packet
}

fn on_device<'d>(rules: &'d Ruleset, call: &Call<'d>, branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    let Call::Chain(_, base) = *call else { return vec![branch] };
    let device = if base.site == Site::Ingress { &branch.packet.input } else { &branch.packet.output };
    let pattern =
        |name: &str| name.strip_suffix('*').map_or(Pattern::Name(name.into()), |it| Pattern::NameStart(it.into()));
    let is_its_device = match base.devices.is_empty() {
        true => Truth::Undecided,
        false => Truth::any(base.devices.iter().map(|name| device.fits(&pattern(name)))),
    };
    let (calls, assumption) = (std::slice::from_ref(call), |is_so| Assumption::OnDevice(base, is_so));
    perhaps(is_its_device, assumption, branch, |branch| match base.site {
        Site::Ingress => before_conntrack(rules, calls, branch, budget),
        _ => in_order(rules, calls, branch, budget),
    })
}
