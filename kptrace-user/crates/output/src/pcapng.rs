//! The headers at each step of each attempt, for Wireshark, with the place and verdict as comments.

use std::{
    io::{self, Write},
    time::Duration,
};

use model::{
    report::{Record, Report, Scope, Step, StepPlace, StepVerdict},
    text::printable,
};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution},
            opt_common::CommonOption,
        },
    },
};

use super::Stream;

/// A comment's length has 16 bits, and a character takes up to four bytes.
const MAX_COMMENT: usize = 4096;

pub struct Pcapng(PcapNgWriter<Vec<u8>>);

impl Pcapng {
    /// There is one interface, since most steps are at a hook and not at a device.
    pub fn new() -> anyhow::Result<Self> {
        let options = vec![
            InterfaceDescriptionOption::IfName("kptrace".into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ];
        let mut writer = PcapNgWriter::new(Vec::new())?;
        writer.write_pcapng_block(InterfaceDescriptionBlock { linktype: DataLink::RAW, snaplen: 0, options })?;
        Ok(Self(writer))
    }
}

impl Stream for Pcapng {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        if let Record::Closed(report) = record {
            for (index, step) in report.path.iter().enumerate().filter(|(_, step)| !step.headers.is_empty()) {
                let mut comments = vec![place(report, step)];
                comments.extend((index + 1 == report.path.len()).then(|| verdict(report)));
                self.0.write_pcapng_block(packet(step, &comments)).map_err(io::Error::other)?;
            }
        }
        out.write_all(&std::mem::take(self.0.get_mut()))
    }
}

fn packet<'a>(step: &'a Step, comments: &[String]) -> EnhancedPacketBlock<'a> {
    let comment = |text: &String| CommonOption::Comment(printable(text).chars().take(MAX_COMMENT).collect());
    // With its true length, a packet whose payload was left out is shown as cut and not as malformed.
    let stated_length = match *step.headers {
        [0x40..=0x4f, _, high, low, ..] => u32::from(u16::from_be_bytes([high, low])),
        [0x60..=0x6f, _, _, _, high, low, ..] => 40 + u32::from(u16::from_be_bytes([high, low])),
        _ => 0,
    };
    EnhancedPacketBlock {
        interface_id: 0,
        timestamp: Duration::from_nanos(step.time.as_nanosecond().try_into().unwrap_or_default()),
        original_len: stated_length.max(step.headers.len() as u32),
        data: step.headers[..].into(),
        options: comments.iter().map(comment).map(EnhancedPacketOption::Common).collect(),
    }
}

/// "master1 FORWARD in=eth0 out=cni0 mark=0x4000: dropped (NETFILTER_DROP) [3fa9c1-1]".
fn place(report: &Report, step: &Step) -> String {
    let scope = match step.scope {
        Scope::Node => "",
        Scope::Pod => " pod",
        Scope::ClientPod => " client-pod",
    };
    let place = match step.place {
        StepPlace::Received => "received",
        StepPlace::Sent => "sent",
        StepPlace::Kernel => "kernel",
        StepPlace::Hook(hook) => hook.name(),
    };
    let verdict = match step.verdict {
        StepVerdict::Passed => "passed",
        StepVerdict::Dropped => "dropped",
        StepVerdict::Taken => "taken",
    };
    let details = [
        step.in_device.as_ref().map(|device| format!(" in={device}")),
        step.out_device.as_ref().map(|device| format!(" out={device}")),
        (step.mark.0 != 0).then(|| format!(" mark={}", step.mark)),
    ];
    let details: String = details.into_iter().flatten().collect();
    let reason = step.drop_reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
    format!("{}{scope} {place}{details}: {verdict}{reason} [{}]", step.node.as_ref().unwrap_or(&report.node), report.id)
}

fn verdict(report: &Report) -> String {
    let mut words = report.headline().to_string();
    words.extend(report.service.as_ref().map(|service| format!(" {service}")));
    words.extend(report.cause.as_ref().map(|cause| format!(", {}: {}", cause.code, cause.summary)));
    words.extend(report.rule.as_ref().map(|rule| format!(" [{rule}]")));
    words
}
