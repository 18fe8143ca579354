//! The OpenAPI document, made from the table of routes.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::route::ID;
use super::{Route, TABLE};
use crate::api::Problem;
use crate::http::JSON;

const LONG: &str = "With `Accept: application/x-ndjson` it reports progress. Hanging up, or \
                    sending the byte 0x18, calls it off.";
const FOLLOWING: &str = "With `Accept: application/x-ndjson` it reports progress. Hanging up leaves \
                         the job alone, and so does the byte 0x18, which gets the answer at once.";

pub const OPENAPI: Route<(), Value> =
    Route::get("/v1/openapi.json", "Gives this document.", |_, ()| {
        Ok(document())
    });

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let refusal = json!({
        "description": "A refusal.",
        "content": { JSON: { "schema": schemas.subschema_for::<Problem>() } },
    });
    let mut paths = json!({});
    for route in TABLE {
        let (head, mut operation) = (route.head(), json!({}));
        let method = head.method.to_lowercase();
        let name = head
            .path
            .trim_start_matches("/v1")
            .replace(ID, "id")
            .replace(['/', '-', '.'], "_");
        operation["operationId"] = json!(format!("{method}{name}"));
        operation["summary"] = json!(
            head.description
                .split(". ")
                .next()
                .map(|it| it.trim_end_matches('.'))
        );
        operation["description"] = match head.is_long {
            true if method == "get" => json!(format!("{} {FOLLOWING}", head.description)),
            true => json!(format!("{} {LONG}", head.description)),
            false => json!(head.description),
        };
        if head.path.contains(ID) {
            operation["parameters"] = json!([
                { "name": "id", "in": "path", "required": true, "schema": { "type": "string" } }
            ]);
        }
        if let Some(body) = route.body(&mut schemas) {
            operation["requestBody"] = body;
        }
        let responses = &mut operation["responses"];
        let content = route.content(&mut schemas);
        if (content.as_ref()).is_none_or(|content| head.is_long && content.get(JSON).is_none()) {
            responses["204"] = json!({ "description": "Done." });
        }
        if let Some(content) = content {
            responses["200"] = json!({ "description": "The answer.", "content": content });
        }
        responses["default"] = json!({ "$ref": "#/components/responses/Refusal" });
        paths[&*head.path][method] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "stent's control socket",
            "version": "1",
            "description": "Served on control.sock in a VM's directory, to the VM's owner alone. \
                            Routes, fields and words may be added, and none is renamed or removed.",
        },
        "paths": paths,
        "components": {
            "responses": { "Refusal": refusal },
            "schemas": schemas.take_definitions(true),
        },
    })
}
