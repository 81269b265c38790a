// Prints what the AsyncAPI project's parser makes of a document: its complaints, and each channel's messages.
const { Parser, fromFile } = require("@asyncapi/parser");

fromFile(new Parser(), process.argv[2])
  .parse()
  .then(({ document, diagnostics }) => {
    const describe = (message) => ({
      name: message.name(),
      headers: Object.keys(message.headers().properties()),
      required: message.payload().required() ?? [],
    });
    const channels = document?.channels().all() ?? [];
    const report = {
      complaints: diagnostics.filter(({ severity }) => severity <= 1).map(({ code, message }) => `${code}: ${message}`),
      channels: Object.fromEntries(channels.map((each) => [each.address(), each.messages().all().map(describe)])),
    };
    console.log(JSON.stringify(report));
  });
