//! The autoscaler's options for one group, from the group's tags.

use std::time::Duration;

use azure_ccm_arm::Tags;

use crate::{
    proto::{Nanoseconds, NodeGroupAutoscalingOptions as Options},
    template::tagged,
};

/// `None` if no tag changes the defaults. Every duration is given in both generations' fields: a missing one is zero to a new
/// autoscaler, and crashes an old one.
pub(crate) fn options(tags: &Tags, mut options: Options) -> Option<Options> {
    let tag = |name: &str| {
        tagged(tags, "autoscaling-options")
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.trim())
    };
    let share = |name| tag(name)?.parse::<f64>().ok().filter(|share| (0.0..=1.0).contains(share));
    let time = |name| humantime::parse_duration(tag(name)?).ok();
    let (shares, times) = (
        ["scaledownutilizationthreshold", "scaledowngpuutilizationthreshold"].map(share),
        [time("scaledownunneededtime"), time("scaledownunreadytime"), None],
    );
    if shares == [None; 2] && times == [None; 3] {
        return None;
    }
    options.scale_down_utilization_threshold = shares[0].unwrap_or(options.scale_down_utilization_threshold);
    options.scale_down_gpu_utilization_threshold = shares[1].unwrap_or(options.scale_down_gpu_utilization_threshold);
    let fields = [
        (&mut options.scale_down_unneeded_time, &mut options.scale_down_unneeded_duration),
        (&mut options.scale_down_unready_time, &mut options.scale_down_unready_duration),
        (&mut options.max_node_provision_time, &mut options.max_node_provision_duration),
    ];
    for ((old, new), given) in fields.into_iter().zip(times) {
        let default = new
            .and_then(|new| Duration::try_from(new).ok())
            .or_else(|| Some(Duration::from_nanos(old.as_ref()?.duration.try_into().ok()?)));
        let nanoseconds = i64::try_from(given.or(default).unwrap_or_default().as_nanos()).unwrap_or(i64::MAX);
        *old = Some(Nanoseconds { duration: nanoseconds });
        *new = Duration::from_nanos(nanoseconds.unsigned_abs()).try_into().ok();
    }
    Some(options)
}
