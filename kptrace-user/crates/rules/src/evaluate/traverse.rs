//! Predicts a packet's whole way through a node.

use model::net::Hook;

use super::{
    AddressType, Assumption, Branch, Device, End, MarkBits, Packet, Tracking, Translation,
    hook::{continue_passed, through},
    target,
    walk::Budget,
};
use crate::save::Dump;

/// What the node's routes make of a packet.
#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    Local,
    Forward(Device),
    /// Either; the device is the one that it would be forwarded by.
    Unknown(Device),
    /// It goes no further, so its branch ends having passed PREROUTING.
    Nowhere,
}

/// Every way that an arriving packet may take: PREROUTING, then INPUT, or FORWARD and POSTROUTING.
/// Rules outside `dumps` share what is still untranslated evenly among `targets`, if there are any.
/// `route` is asked about the packet as PREROUTING leaves it, unless its destination is known to be local.
pub fn traverse<'d>(
    dumps: &[&'d Dump],
    packet: Packet,
    targets: &[End],
    route: impl Fn(&Branch) -> Route,
) -> Vec<Branch<'d>> {
    let budget = &mut Budget::new();
    let branches = through(dumps, Hook::Prerouting, Branch::start(Hook::Prerouting, packet), budget);
    let branches = continue_passed(branches, |branch| share(branch, targets));
    continue_passed(branches, |mut branch| {
        let is_local = branch.packet.destination.address_type == Some(AddressType::Local);
        match if is_local { Route::Local } else { route(&branch) } {
            Route::Nowhere => vec![branch],
            Route::Local => deliver(dumps, branch, budget),
            Route::Forward(device) => forward(dumps, branch, device, budget),
            Route::Unknown(device) => {
                let Some(mut local) = budget.split(&mut branch) else { return vec![branch] };
                branch.assumptions.push(Assumption::Local(false));
                local.assumptions.push(Assumption::Local(true));
                let mut branches = forward(dumps, branch, device, budget);
                branches.extend(deliver(dumps, local, budget));
                branches
            }
        }
    })
}

fn share<'d>(branch: Branch<'d>, targets: &[End]) -> Vec<Branch<'d>> {
    let is_open = matches!(branch.packet.tracking, Tracking::Tracked(it) if it.dnat == Translation::Unchanged);
    if !is_open || targets.is_empty() {
        return vec![branch];
    }
    let to = |target: &End| {
        let mut branch = Branch { probability: branch.probability / targets.len() as f64, ..branch.clone() };
        target::dnat(&mut branch.packet, *target);
        // Those rules may mark it too.
        branch.packet.mark = MarkBits::UNKNOWN;
        branch
    };
    targets.iter().map(to).collect()
}

fn deliver<'d>(dumps: &[&'d Dump], mut branch: Branch<'d>, budget: &mut Budget) -> Vec<Branch<'d>> {
    branch.packet.destination.address_type = Some(AddressType::Local);
    through(dumps, Hook::Input, branch, budget)
}

fn forward<'d>(dumps: &[&'d Dump], mut branch: Branch<'d>, device: Device, budget: &mut Budget) -> Vec<Branch<'d>> {
    branch.packet.destination.address_type = Some(AddressType::Remote);
    branch.packet.output = device;
    continue_passed(through(dumps, Hook::Forward, branch, budget), |mut branch| {
        // Whether POSTROUTING sees the input device depends on the kernel's version.
        branch.packet.input = Device::UNKNOWN;
        through(dumps, Hook::Postrouting, branch, budget)
    })
}
