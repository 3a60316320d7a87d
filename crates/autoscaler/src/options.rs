//! Cluster-autoscaler's options for one group, from the group's tags.

use std::{sync::Once, time::Duration};

use azure_ccm_arm::Tags;

use crate::{
    proto::{Nanoseconds, NodeGroupAutoscalingOptions as Options},
    template::prefixed_tags,
};

/// The options that a group's tags set.
#[derive(Default, PartialEq)]
struct Overrides {
    utilization_threshold: Option<f64>,
    gpu_utilization_threshold: Option<f64>,
    unneeded_time: Option<Duration>,
    unready_time: Option<Duration>,
}

impl Overrides {
    /// A tag whose value is not valid counts as absent.
    fn from_tags(tags: &Tags) -> Self {
        let tag = |name: &str| {
            let (_, value) =
                prefixed_tags(tags, "autoscaling-options").find(|(key, _)| key.eq_ignore_ascii_case(name))?;
            Some(value.trim())
        };
        let fraction = |name| tag(name)?.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
        let duration = |name| humantime::parse_duration(tag(name)?).ok();
        Self {
            utilization_threshold: fraction("scaledownutilizationthreshold"),
            gpu_utilization_threshold: fraction("scaledowngpuutilizationthreshold"),
            unneeded_time: duration("scaledownunneededtime"),
            unready_time: duration("scaledownunreadytime"),
        }
    }
}

/// The `defaults` as a group's tags change them. `None` has cluster-autoscaler keep its defaults.
pub(crate) fn options(tags: &Tags, defaults: Options) -> Option<Options> {
    let overrides = Overrides::from_tags(tags);
    if overrides == Overrides::default() {
        return None;
    }
    // Options replace the defaults whole. Releases 1.27 and 1.28 have a provision time that their wire format lacks, so
    // they would take it for zero and delete every new VM at once. Their requests look like those of older releases.
    let Some(provision_time) = read_duration(defaults.max_node_provision_time, defaults.max_node_provision_duration)
    else {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!("The autoscaling-options tags are ignored: they need cluster-autoscaler 1.29")
        });
        return None;
    };
    let default_unneeded = read_duration(defaults.scale_down_unneeded_time, defaults.scale_down_unneeded_duration);
    let default_unready = read_duration(defaults.scale_down_unready_time, defaults.scale_down_unready_duration);
    let unneeded = nanoseconds(overrides.unneeded_time.or(default_unneeded).unwrap_or_default());
    let unready = nanoseconds(overrides.unready_time.or(default_unready).unwrap_or_default());
    let provision = nanoseconds(provision_time);

    // Each duration goes in the fields of both generations: a missing one is zero to a new release, and crashes an old one.
    Some(Options {
        scale_down_utilization_threshold: overrides
            .utilization_threshold
            .unwrap_or(defaults.scale_down_utilization_threshold),
        scale_down_gpu_utilization_threshold: overrides
            .gpu_utilization_threshold
            .unwrap_or(defaults.scale_down_gpu_utilization_threshold),
        scale_down_unneeded_time: Some(unneeded),
        scale_down_unneeded_duration: protobuf_duration(unneeded),
        scale_down_unready_time: Some(unready),
        scale_down_unready_duration: protobuf_duration(unready),
        max_node_provision_time: Some(provision),
        max_node_provision_duration: protobuf_duration(provision),
        ..defaults
    })
}

fn read_duration(old: Option<Nanoseconds>, new: Option<prost_types::Duration>) -> Option<Duration> {
    let from_old = || Some(Duration::from_nanos(old?.duration.try_into().ok()?));
    new.and_then(|new| new.try_into().ok()).or_else(from_old)
}

fn nanoseconds(duration: Duration) -> Nanoseconds {
    Nanoseconds { duration: duration.as_nanos().try_into().unwrap_or(i64::MAX) }
}

fn protobuf_duration(nanoseconds: Nanoseconds) -> Option<prost_types::Duration> {
    Duration::from_nanos(nanoseconds.duration.unsigned_abs()).try_into().ok()
}
