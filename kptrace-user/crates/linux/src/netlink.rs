//! The few netlink helpers that `netlink-bindings` lacks.

use std::{io, os::fd::OwnedFd};

use netlink_bindings::{traits::NetlinkRequest, utils};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

pub use netlink_socket2::NetlinkSocket as Socket;

/// A bare socket for netfilter's messages, which never blocks.
pub fn open_netfilter() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(net::netlink::NETFILTER))?)
}

/// Sends a dump request and keeps what `each` makes of the replies.
pub fn dump<R: NetlinkRequest, T>(
    socket: &mut Socket,
    request: &R,
    mut each: impl FnMut(R::ReplyType<'_>) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut replies = socket.request(request)?;
    let mut kept = Vec::new();
    while let Some(reply) = replies.recv() {
        kept.extend(each(reply?));
    }
    Ok(kept)
}

/// Attributes that the bindings do not describe. Their numbers come from libc or from named constants.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        utils::find_attr(self.0, kind)
    }

    /// Empty if there is no such attribute.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        utils::IterableChunks::new(self.0).map(|(_, item)| Self(item))
    }

    pub fn text(self, kind: u16) -> Option<std::borrow::Cow<'a, str>> {
        self.bytes(kind).map(model::text::from_c)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes(kind)?.first_chunk()?))
    }

    /// nftables' numbers are big-endian.
    pub fn be32(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(*self.bytes(kind)?.first_chunk()?))
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        Some(u64::from_be_bytes(*self.bytes(kind)?.first_chunk()?))
    }
}

/// Writes attributes that the bindings do not describe.
pub struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        utils::push_header(self.0, kind, value.len() as u16);
        self.0.extend(value);
        utils::align(self.0);
        self
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn be32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = utils::push_nested_header(self.0, kind);
        fill(self);
        utils::finalize_nested_header(self.0, start);
        self
    }
}

/// A name from the kernel, which need not be UTF-8.
pub fn name(name: &std::ffi::CStr) -> smol_str::SmolStr {
    name.to_string_lossy().into()
}
