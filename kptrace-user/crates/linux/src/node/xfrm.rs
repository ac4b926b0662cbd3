//! IPsec's policies.

use std::io;

use ipnet::IpNet;
use model::{facts::node::XfrmPolicy, net::Family};
use netlink_bindings::traits::{NetlinkRequest, Protocol};

use super::modules::XFRM_USER;
use crate::netlink::{self, Socket};

const XFRM_MSG_GETPOLICY: u16 = 0x15;

pub fn policies(socket: &mut Socket) -> io::Result<Vec<XfrmPolicy>> {
    // Without the module nothing can have made a policy, short of PF_KEY.
    if !XFRM_USER.is_in_kernel() {
        return Ok(Vec::new());
    }
    netlink::dump(socket, &Request, policy)
}

/// From a `struct xfrm_userpolicy_info`.
fn policy(info: &[u8]) -> Option<XfrmPolicy> {
    let info = info.get(..162)?;
    let word = |at: usize| Some(u32::from_ne_bytes(*info[at..].first_chunk()?));
    let family = Family::BOTH.into_iter().find(|it| u16::from(it.number()).to_ne_bytes() == info[40..42])?;
    let network = |at: usize, length: u8| IpNet::new(family.ip(&info[at..at + 16])?, length).ok();
    Some(XfrmPolicy {
        destination: network(0, info[42])?,
        source: network(16, info[43])?,
        priority: word(152)?,
        index: word(156)?,
        direction: (*["in", "out", "fwd"].get(usize::from(info[160]))?).into(),
        blocks: info[161] == 1,
    })
}

struct Request;

impl NetlinkRequest for Request {
    type ReplyType<'a> = &'a [u8];

    fn protocol(&self) -> Protocol {
        Protocol::Raw { protonum: libc::NETLINK_XFRM as u16, request_type: XFRM_MSG_GETPOLICY }
    }

    fn flags(&self) -> u16 {
        libc::NLM_F_DUMP as u16
    }

    fn payload(&self) -> &[u8] {
        &[]
    }

    fn decode_reply(reply: &[u8]) -> &[u8] {
        reply
    }
}
