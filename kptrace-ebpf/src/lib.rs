//! What the kernel programs and user space agree on. Every type is plain bytes: any bit pattern
//! is a value, so reading one out of the ring buffer needs no `unsafe`.
//!
//! This layout is internal to kptrace, and may change in any release.

#![no_std]

pub mod event;
pub mod incident;
pub mod layout;
pub mod selection;

/// An IPv6 address, or an IPv4 address in the first four bytes and zeros after.
pub type Address = [u8; 16];
