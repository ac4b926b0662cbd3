//! Finds trace tables that no kptrace owns. One comes back when a ruleset that was saved during a
//! trace is loaded, and then traces packets for good.

use std::io;

use model::{facts::rules::TableFamily, text};
use netlink_bindings::nftables::Request;

use super::{TABLE_PREFIX, table::OWNER};
use crate::{
    netlink::{self, Socket},
    rulebook::nft,
};

pub struct Leftover {
    name: String,
    handle: u64,
}

pub fn find() -> io::Result<Vec<Leftover>> {
    if !nft::is_loaded() {
        return Ok(Vec::new());
    }
    let request = Request::new().op_gettable_dump(&nft::header(TableFamily::Inet));
    netlink::dump(&mut Socket::new(), &request, |(_, table)| {
        let name = table.get_name().ok()?.to_string_lossy().into_owned();
        let is_leftover = name.starts_with(TABLE_PREFIX) && table.get_flags().ok()? & OWNER == 0;
        is_leftover.then_some(Leftover { name, handle: table.get_handle().ok()? })
    })
}

impl Leftover {
    pub fn problem(&self) -> String {
        format!(
            "the nftables table inet {} came back with a saved ruleset, and traces packets for no kptrace",
            self.name
        )
    }

    pub fn remedy(&self) -> String {
        // nft would read any other name as a command.
        let table = if text::is_plain_name(&self.name) { self.name.clone() } else { format!("handle {}", self.handle) };
        format!("Run `nft delete table inet {table}`, and take the table out of the saved ruleset")
    }
}
