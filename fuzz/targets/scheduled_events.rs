//! An answer of Scheduled Events is read whole or not at all, and any time in it can be shown.
#![no_main]

use azure_ccm_imds::ScheduledEvent;
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let fields: Vec<_> = text.split('|').chain([""; 4]).collect();
    let event = json!({
        "EventId": "id", "NotBefore": fields[0], "EventType": fields[1], "EventStatus": fields[2], "Resources": [fields[3]],
    });
    for answer in [text.to_owned(), json!({"Events": [event]}).to_string()] {
        let Ok(events) = ScheduledEvent::parse_all(answer.as_bytes()) else { continue };
        if let Ok(document) = serde_json::from_str::<Value>(&answer)
            && let Some(listed) = document["Events"].as_array()
        {
            assert_eq!(events.len(), listed.len());
        }
        for event in events {
            assert!(event.vms.iter().all(|name| event.affects(&name.to_ascii_uppercase())));
            if let Some(time) = event.not_before {
                assert_eq!(httpdate::parse_http_date(&httpdate::fmt_http_date(time)).ok(), Some(time));
            }
        }
    }
});
