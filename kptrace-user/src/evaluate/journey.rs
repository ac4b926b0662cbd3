//! Predicts a packet's whole way through a node.

use super::{
    AddressType, Assumption, Branch, Device, Packet,
    hook::{continue_passed, through},
    walk::Budget,
};
use crate::{net::Hook, rules::save::Dump};

/// What the node's routes make of a packet.
#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Local,
    Forward(Device),
    /// Either; the device is the one that it would be forwarded by.
    Unknown(Device),
}

/// Every way that an arriving packet may take: PREROUTING, then INPUT, or FORWARD and POSTROUTING.
/// `route` is asked about the packet as PREROUTING leaves it, unless its destination is known to be local.
pub fn journey<'d>(dump: &'d Dump, packet: Packet, route: impl Fn(&Packet) -> Route) -> Vec<Branch<'d>> {
    let budget = &mut Budget::new();
    let branches = through(dump, Hook::Prerouting, Branch::start(Hook::Prerouting, packet), budget);
    continue_passed(branches, |mut branch| {
        let is_local = branch.packet.destination.address_type == Some(AddressType::Local);
        match if is_local { Route::Local } else { route(&branch.packet) } {
            Route::Local => deliver(dump, branch, budget),
            Route::Forward(device) => forward(dump, branch, device, budget),
            Route::Unknown(device) => {
                let Some(mut local) = budget.split(&mut branch) else { return vec![branch] };
                branch.assumptions.push(Assumption::Local(false));
                local.assumptions.push(Assumption::Local(true));
                let mut branches = forward(dump, branch, device, budget);
                branches.extend(deliver(dump, local, budget));
                branches
            }
        }
    })
}

fn deliver<'d>(dump: &'d Dump, mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    branch.packet.destination.address_type = Some(AddressType::Local);
    through(dump, Hook::Input, branch, budget)
}

fn forward<'d>(dump: &'d Dump, mut branch: Branch<'d>, device: Device, budget: &mut Budget) -> Vec<Branch<'d>> {
    branch.packet.destination.address_type = Some(AddressType::Remote);
    branch.packet.output = device;
    continue_passed(through(dump, Hook::Forward, branch, budget), |mut branch| {
        // Whether POSTROUTING sees the input device depends on the kernel's version.
        branch.packet.input = Device::UNKNOWN;
        through(dump, Hook::Postrouting, branch, budget)
    })
}
