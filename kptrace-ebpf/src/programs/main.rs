//! The kernel programs. They only read: no packet is changed, and every hook accepts.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod admission;
mod connect;
mod connections;
mod datagram;
mod flows;
mod follow;
mod gate;
mod kernel;
mod parse;
mod prefilter;
mod progress;
mod record;
mod segment;
mod words;

use aya_ebpf::{EbpfContext, macros::btf_tracepoint, programs::BtfTracePointContext};
use kptrace_ebpf::{
    event::point,
    layout::{CONTEXT_SKB, CONTEXT_STATE},
};

use crate::{
    kernel::{Buffer, Device, field, offset},
    prefilter::Opening,
    record::Place,
};

const NF_ACCEPT: i32 = 1;
const NF_INET_PRE_ROUTING: u8 = 0;
const NF_INET_LOCAL_OUT: u8 = 3;
const NF_INET_POST_ROUTING: u8 = 4;

#[btf_tracepoint(function = "netif_receive_skb")]
pub fn kpt_received(context: BtfTracePointContext) -> i32 {
    let buffer = Buffer(context.arg(0));
    if gate::is_idle() && !buffer.is_on_node() {
        return 0;
    }
    datagram::forget_latest();
    if let Some(headers) = buffer.headers_on_arrival() {
        record::if_followed(buffer, headers, (point::RECEIVED, 0), Opening::BeforeNat, || Place {
            input: buffer.device(),
            ..Place::new(point::RECEIVED, buffer.namespace())
        });
    }
    0
}

#[btf_tracepoint(function = "net_dev_queue")]
pub fn kpt_sent(context: BtfTracePointContext) -> i32 {
    let buffer = Buffer(context.arg(0));
    // Without netfilter programs, this is where a local SYN is first seen.
    let opening = if buffer.is_locally_made() && buffer.is_on_node() { Opening::AfterNat } else { Opening::Never };
    let may_be_of_connection = || {
        follow::has_connections()
            && (!buffer.is_established() || follow::may_select(buffer.original_port()))
            && buffer.is_on_node()
    };
    if opening == Opening::Never && gate::is_idle() && !may_be_of_connection() {
        return 0;
    }
    if let Some(headers) = buffer.headers() {
        record::if_followed(buffer, headers, (point::SENT, 0), opening, || Place {
            output: buffer.device(),
            ..Place::new(point::SENT, buffer.namespace())
        });
    }
    0
}

#[btf_tracepoint(function = "kfree_skb")]
pub fn kpt_dropped(context: BtfTracePointContext) -> i32 {
    let buffer = Buffer(context.arg(0));
    let drop_location = context.arg(1);
    // The verifier skips the branch, and so the missing argument, on kernels that lack it.
    let drop_reason = if offset!(has_drop_reason) == 1 {
        // SAFETY: The context is the tracepoint's arguments, each widened to 64 bits.
        unsafe { context.as_ptr().cast::<u64>().add(2).read_volatile() as u32 }
    } else {
        0
    };
    if let Some(headers) = buffer.headers() {
        record::if_followed(buffer, headers, (point::DROPPED, 0), Opening::AtDrop, || Place {
            input: buffer.device(),
            drop_location,
            drop_reason,
            ..Place::new(point::DROPPED, buffer.namespace())
        });
    }
    0
}

#[btf_tracepoint(function = "inet_sock_set_state")]
pub fn kpt_state(context: BtfTracePointContext) -> i32 {
    const TCP_SYN_SENT: i32 = 2;
    const TCP_CLOSE: i32 = 7;
    if context.arg::<i32>(1) == TCP_SYN_SENT && context.arg::<i32>(2) == TCP_CLOSE {
        connect::closed(context.arg(0));
    }
    0
}

#[btf_tracepoint(function = "fib_table_lookup")]
pub fn kpt_route(context: BtfTracePointContext) -> i32 {
    if context.arg::<i32>(3) != 0 {
        connect::not_in_table(4, context.arg(0), context.arg(1), connect::net_of_current_task);
    }
    0
}

#[btf_tracepoint(function = "fib6_table_lookup")]
pub fn kpt_route6(context: BtfTracePointContext) -> i32 {
    const RTN_BLACKHOLE: u8 = 6;
    const RTN_PROHIBIT: u8 = 8;
    if (RTN_BLACKHOLE..=RTN_PROHIBIT).contains(&field(context.arg(1), offset!(connect.fib6_result_type))) {
        let table = field(context.arg(2), offset!(connect.fib6_table_id));
        connect::not_in_table(6, table, context.arg(3), || context.arg(0));
    }
    0
}

// aya has no netfilter program type. These two sit in a section that it can parse, and user space
// loads them itself.

#[unsafe(no_mangle)]
#[unsafe(link_section = "socket")]
pub extern "C" fn kpt_hook_enter(context: u64) -> i32 {
    in_hook(context, point::HOOK_ENTERED)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "socket")]
pub extern "C" fn kpt_hook_pass(context: u64) -> i32 {
    in_hook(context, point::HOOK_PASSED)
}

#[inline(always)]
fn in_hook(context: u64, point: u8) -> i32 {
    let buffer = Buffer(field(context, CONTEXT_SKB));
    let state: u64 = field(context, CONTEXT_STATE);
    let hook = field(state, offset!(state_hook));
    // A SYN out of IPsec's transport mode arrives on no device.
    let may_be_first = point == point::HOOK_ENTERED
        && (hook == NF_INET_LOCAL_OUT || hook == NF_INET_PRE_ROUTING && buffer.is_from_ipsec());
    if !may_be_first && gate::is_idle() {
        return NF_ACCEPT;
    }
    let opening = if may_be_first { Opening::BeforeNat } else { Opening::Never };
    record::if_followed(buffer, buffer.network_headers(), (point, hook), opening, || {
        Place {
            hook,
            input: Device(kernel::read(state, offset!(state_input))),
            output: Device(kernel::read(state, offset!(state_output))),
            // A netfilter link runs only in the namespace that made it.
            ..Place::new(point, follow::node_namespace())
        }
    });
    NF_ACCEPT
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
