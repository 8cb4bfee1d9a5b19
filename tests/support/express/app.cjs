// node app.cjs PORT EXPORTER, with the packages on NODE_PATH. The OTEL_* variables say where spans go.
const [port, exporter] = process.argv.slice(2);
const { BatchSpanProcessor, NodeTracerProvider } = require("@opentelemetry/sdk-trace-node");
const { detectResources, envDetector } = require("@opentelemetry/resources");
const { OTLPTraceExporter } = require(`@opentelemetry/exporter-trace-otlp-${exporter}`);
const { HttpInstrumentation } = require("@opentelemetry/instrumentation-http");
const { ExpressInstrumentation } = require("@opentelemetry/instrumentation-express");

const provider = new NodeTracerProvider({
  resource: detectResources({ detectors: [envDetector] }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter(), { scheduledDelayMillis: 200 })],
});
provider.register();
require("@opentelemetry/instrumentation").registerInstrumentations({
  instrumentations: [new HttpInstrumentation(), new ExpressInstrumentation()],
});

const app = require("express")();
app.set("trust proxy", "loopback");
app.use(require("express-rate-limit").rateLimit({ windowMs: 3_600_000, limit: 3 }));
app.get("/users/:name", (request, response) => response.send("hello"));
app.listen(port, "127.0.0.1");
