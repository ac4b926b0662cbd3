//! Predicts a packet's whole way through a node.

use model::net::Hook;

use super::{
    AddressType, Assumption, Branch, Device, Packet, Truth,
    hook::{continue_passed, through},
    link::{Stretch, along},
    walk::Budget,
};
use crate::Ruleset;

/// What the node's routes make of a packet.
#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Local,
    /// With whether that device is a bridge.
    Forward(Device, Truth),
    /// Either; the device is the one that it would be forwarded by.
    Unknown(Device),
    /// It goes no further, so its branch ends having passed PREROUTING.
    Nowhere,
}

/// Every way that an arriving packet may take: PREROUTING, then INPUT, or FORWARD and POSTROUTING.
/// `route` is asked about the packet as PREROUTING leaves it, unless its destination is known to be local.
pub fn traverse<'d>(rules: &'d Ruleset, packet: Packet, route: impl Fn(&Branch) -> Route) -> Vec<Branch<'d>> {
    let budget = &mut Budget::new();
    let arrived = along(rules, Stretch::Arrival, Branch::start(Hook::Prerouting, packet), budget);
    let branches = continue_passed(arrived, |branch| through(rules, Hook::Prerouting, branch, budget));
    continue_passed(branches, |mut branch| {
        let is_local = branch.packet.destination.address_type == Some(AddressType::Local);
        match if is_local { Route::Local } else { route(&branch) } {
            Route::Nowhere => vec![branch],
            Route::Local => deliver(rules, branch, budget),
            Route::Forward(device, is_bridge) => forward(rules, branch, device, is_bridge, budget),
            Route::Unknown(device) => {
                let Some(mut local) = budget.split(&mut branch) else { return vec![branch] };
                branch.assumptions.push(Assumption::Local(false));
                local.assumptions.push(Assumption::Local(true));
                let mut branches = forward(rules, branch, device, Truth::Undecided, budget);
                branches.extend(deliver(rules, local, budget));
                branches
            }
        }
    })
}

fn deliver<'d>(rules: &'d Ruleset, mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    branch.packet.destination.address_type = Some(AddressType::Local);
    continue_passed(along(rules, Stretch::FromBridge, branch, budget), |branch| {
        through(rules, Hook::Input, branch, budget)
    })
}

fn forward<'d>(
    rules: &'d Ruleset,
    mut branch: Branch<'d>,
    device: Device,
    is_bridge: Truth,
    budget: &mut Budget,
) -> Vec<Branch<'d>> {
    let is_bridged = is_bridge == Truth::Yes && device == branch.packet.input;
    branch.packet.destination.address_type = Some(AddressType::Remote);
    branch.packet.output = device;
    if is_bridged
        || is_bridge != Truth::No
            && branch.packet.bridge_input != Device::Absent
            && !matches!(branch.packet.input, Device::Named(_))
    {
        branch.packet.bridge_output = if is_bridged { Device::SOME } else { Device::UNKNOWN };
    }
    let stretch = if is_bridged { Stretch::AcrossBridge } else { Stretch::FromBridge };
    let branches =
        continue_passed(along(rules, stretch, branch, budget), |it| through(rules, Hook::Forward, it, budget));
    let branches = continue_passed(branches, |mut branch| {
        // Whether POSTROUTING sees the input device depends on the kernel's version.
        branch.packet.input = Device::UNKNOWN;
        through(rules, Hook::Postrouting, branch, budget)
    });
    if is_bridged {
        branches
    } else {
        continue_passed(branches, |it| along(rules, Stretch::Departure(is_bridge), it, budget))
    }
}
