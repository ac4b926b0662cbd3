//! The few netlink helpers that `netlink-bindings` lacks.

use std::{io, os::fd::OwnedFd};

use netlink_bindings::{
    traits::{NetlinkRequest, Protocol},
    utils,
};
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

/// For a long dump of netfilter's, of which `each` gets each message's attributes. The kernel walks its list from the
/// start for each page, and fills larger pages for a larger buffer than [`Socket`] has.
pub fn dump_long<T>(
    request: &impl NetlinkRequest,
    mut each: impl FnMut(Attributes) -> Option<T>,
) -> io::Result<Vec<T>> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    const NFGENMSG: usize = 4;
    let Protocol::Raw { request_type, .. } = request.protocol() else { return Err(io::ErrorKind::Unsupported.into()) };
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(net::netlink::NETFILTER))?;
    let (length, flags) = ((HEADER + request.payload().len()) as u32, request.flags() | libc::NLM_F_REQUEST as u16);
    let header = [&length.to_ne_bytes()[..], &request_type.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]].concat();
    net::send(&socket, &[&header, request.payload()].concat(), net::SendFlags::empty())?;
    let (mut page, mut kept) = (vec![0; 32 << 10], Vec::new());
    loop {
        let length = rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut page[..]))?;
        let mut rest = &page[..length];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
            if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&u16::from_ne_bytes([e, f]).into()) {
                let error = body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                return if error < 0 { Err(io::Error::from_raw_os_error(-error)) } else { Ok(kept) };
            }
            kept.extend(each(Attributes(body.get(NFGENMSG..).unwrap_or_default())));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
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
