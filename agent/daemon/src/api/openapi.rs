//! The OpenAPI 3.1 document, made from the route table and the wire types. Schemas come from schemars, which reads
//! serde's own attributes, so they cannot drift from what is sent.

use std::borrow::Cow;

use nodeagent_proto::{DEFAULT_PORT, Event, ProblemDocument, VERSION};
use schemars::{
    JsonSchema, Schema, SchemaGenerator,
    generate::SchemaSettings,
    json_schema,
    transform::{RecursiveTransform, ReplaceBoolSchemas},
};
use serde_json::{Map, Value, json};

use super::{call::REQUEST_ID, problems, route::Route, routes};

const SCHEMAS: &str = "/components/schemas";

pub struct Bytes;

impl JsonSchema for Bytes {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Bytes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "binary"})
    }
}

/// One message of an event stream.
pub struct StreamedEvent;

impl JsonSchema for StreamedEvent {
    fn schema_name() -> Cow<'static, str> {
        "StreamedEvent".into()
    }

    fn json_schema(types: &mut SchemaGenerator) -> Schema {
        let data = json!({"type": "string", "contentMediaType": "application/json", "contentSchema": types.subschema_for::<Event>()});
        json_schema!({"type": "object", "required": ["id", "data"], "properties": {"id": {"type": "string"}, "data": data}})
    }
}

/// Puts a schema in the forms that client generators understand.
fn simplify(schema: &mut Schema) {
    schema.remove("default");
    if schema.get("format").is_some_and(|format| format == "uint32") {
        schema.insert("maximum".into(), u32::MAX.into());
    }
    let words =
        |choice: &Value| choice["enum"].as_array().cloned().or_else(|| Some(vec![choice.get("const")?.clone()]));
    let choices = schema.get("oneOf").and_then(Value::as_array);
    if let Some(words) = choices.and_then(|choices| choices.iter().map(words).collect::<Option<Vec<_>>>()) {
        schema.remove("oneOf");
        schema.insert("type".into(), "string".into());
        schema.insert("enum".into(), words.concat().into());
    }
}

/// Gives each kind of intent a name, such as `RejoinIntent`.
fn name_intents(schemas: &mut Map<String, Value>) {
    let kinds = schemas["Intent"]["oneOf"].as_array().cloned().unwrap_or_default();
    let mut mapping = Map::new();
    for schema in kinds {
        let kind = schema["properties"]["kind"]["const"].as_str().unwrap_or_default().to_owned();
        let name = kind.split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect::<String>() + "Intent";
        mapping.insert(kind, json!(format!("#{SCHEMAS}/{name}")));
        schemas.insert(name, schema);
    }
    schemas["Intent"]["oneOf"] = mapping.values().map(|target| json!({"$ref": target})).collect();
    schemas["Intent"]["discriminator"] = json!({"propertyName": "kind", "mapping": mapping});
}

fn operation(route: &Route, types: &mut SchemaGenerator) -> Value {
    let mut shape = |shape: super::route::Shape| {
        let mut schema = shape(types);
        simplify(&mut schema);
        schema
    };
    let parameters = route.parameters.iter().map(|parameter| {
        let (place, schema) = (parameter.place, shape(parameter.shape));
        json!({"name": parameter.name, "in": place, "required": place == "path", "schema": schema})
    });
    let parameters: Vec<_> = parameters.collect();
    let (status, media_type, answer) = route.answer;
    let headers = json!({REQUEST_ID: {"$ref": "#/components/headers/RequestId"}});
    let mut operation = json!({
        "operationId": route.name,
        "summary": route.summary,
        "x-role": route.access.to_string(),
        "responses": {
            status.to_string(): {"description": "Success", "headers": headers, "content": {media_type: {"schema": shape(answer)}}},
            "default": {"$ref": "#/components/responses/Problem"},
        },
    });
    if !parameters.is_empty() {
        operation["parameters"] = parameters.into();
    }
    if let Some((media_type, body)) = route.body {
        operation["requestBody"] = json!({"required": true, "content": {media_type: {"schema": shape(body)}}});
    }
    operation
}

pub fn openapi() -> String {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = SCHEMAS.into());
    let mut no_booleans = ReplaceBoolSchemas::default();
    no_booleans.skip_additional_properties = true;
    let settings = settings.with_transform(RecursiveTransform(simplify)).with_transform(no_booleans);
    let (mut types, mut paths) = (settings.into_generator(), json!({}));
    for route in routes() {
        paths[route.path][route.method.to_lowercase()] = operation(&route, &mut types);
    }
    let problem = types.subschema_for::<ProblemDocument>();
    let mut schemas = types.take_definitions(true);
    name_intents(&mut schemas);
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {"title": "nodeagent", "version": VERSION, "description": "The maintenance API of one Kubernetes node. `x-role` is the least role that may call a route."},
        "servers": [{"url": format!("https://{{node}}:{DEFAULT_PORT}"), "variables": {"node": {"default": "localhost"}}}],
        "security": [{"certificate": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"certificate": {"type": "mutualTLS"}},
            "headers": {"RequestId": {"description": "The request's own, if it sent one.", "required": true, "schema": {"type": "string"}}},
            "responses": {"Problem": {
                "description": "A refusal or a failure. Programs match on `code`.",
                "headers": {REQUEST_ID: {"$ref": "#/components/headers/RequestId"}},
                "content": {problems::MEDIA_TYPE: {"schema": problem}},
            }},
        },
    });
    document.sort_all_objects();
    format!("{document:#}\n")
}
