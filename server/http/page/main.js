// The page: a chat, and beside it the engine as it works.

import * as attachments from "./chat/attachments.js";
import { setHasChatTemplate, startChat } from "./chat/chat.js";
import { showSnapshot, showStale } from "./engine/panels.js";
import { watchServer } from "./engine/watch.js";

startChat();
watchServer({
  onSnapshot(snapshot) {
    setHasChatTemplate(snapshot.has_chat_template);
    attachments.setAllowed(snapshot.has_chat_template && snapshot.max_images > 0);
    showSnapshot(snapshot);
  },
  onFailure: showStale,
});
